"""Benchmarks. The pages under docs/ give their commands and current figures."""
