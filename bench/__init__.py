"""Benchmarks. docs/local-model.md gives the commands and the current figures."""
