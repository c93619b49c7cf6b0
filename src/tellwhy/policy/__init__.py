"""Judge a call before it runs: allow it, ask a person, or block it."""
