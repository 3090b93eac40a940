"""Policies: alpha vectors, closed graphs with their certificates and files, and the agent."""
