"""Judge each call, record it, and wait for a human in the loop. It imports no model."""
