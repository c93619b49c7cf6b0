"""What recording a step costs: tellwhy, bare SQLite and other frameworks, in one run."""
