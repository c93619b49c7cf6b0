"""Adapters that put a `Gate` into another framework's agent. Each needs its own extra."""
