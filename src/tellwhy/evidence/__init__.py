"""What can be told from a run's messages alone, with no model and no I/O."""
