"""Pretrained weights: fetching them from the Hub, and reading checkpoints."""
