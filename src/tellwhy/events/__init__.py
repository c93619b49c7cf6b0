"""The kinds of event, and the state that is folded from them. Nothing here does I/O."""
