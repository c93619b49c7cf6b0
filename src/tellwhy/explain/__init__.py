"""Readers of the journal that say why."""
