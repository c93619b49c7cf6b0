"""Agents that run by name, as in `tellwhy run refund "..."`, and are short enough to copy."""
