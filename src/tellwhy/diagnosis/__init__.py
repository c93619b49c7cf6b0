"""Look back at a run with a model's help: the tested cause of a step, and reflection."""
