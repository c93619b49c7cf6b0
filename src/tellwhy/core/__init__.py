"""Events, messages, the fold and errors. Nothing here does I/O."""
