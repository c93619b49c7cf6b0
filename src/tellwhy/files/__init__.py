"""Read the files that people write, however their editor saved them."""
