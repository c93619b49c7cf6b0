"""Tools: describing them, checking their arguments and running them."""
