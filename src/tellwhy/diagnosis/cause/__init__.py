"""Test a reason instead of trusting it: remove parts of a context, and see what changes."""
