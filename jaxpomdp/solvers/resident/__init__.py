"""A search whose data stays on accelerators, or on several devices, beside the host's own."""
