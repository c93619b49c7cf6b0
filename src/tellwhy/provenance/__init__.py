"""Trace each value to the place where the model could have read it. No model is asked."""
