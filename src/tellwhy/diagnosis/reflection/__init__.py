"""A report on how a run went, from its record, a model's review and people's corrections."""
