"""Long-term memory: what is kept, and how it is found again."""
