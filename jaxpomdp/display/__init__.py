"""What users see in a terminal or a notebook: summaries of results, and progress."""
