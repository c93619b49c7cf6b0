"""The loop and what it does: ask a model, judge and run calls, wait for a person, resume."""
