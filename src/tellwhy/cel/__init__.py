"""Conditions in the Common Expression Language: parsed, checked against types, then run.

docs/policy.md says where this differs from the standard, and docs/architecture.md why it is ours.
"""
