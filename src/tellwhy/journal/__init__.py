"""The flight recorder: an append-only, hash-chained store of events."""
