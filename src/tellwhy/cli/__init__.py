"""The `tellwhy` command."""
