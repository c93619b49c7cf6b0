"""Text, JSON and YAML: reading, repairing, tokenising and wording them."""
