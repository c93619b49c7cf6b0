"""Checks for what looks wrong in a run, such as a hallucinated id. No model is asked."""
