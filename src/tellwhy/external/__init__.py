"""Govern an agent whose loop is not ours."""
