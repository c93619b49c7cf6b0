"""The loop, and the three things that it does: ask a model, read its decision, run calls."""
