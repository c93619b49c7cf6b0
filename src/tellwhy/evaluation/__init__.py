"""Scenarios: what an agent must do, tried several times after each change."""
