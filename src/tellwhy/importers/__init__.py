"""Bring other frameworks' runs into the journal, as ordinary events."""
