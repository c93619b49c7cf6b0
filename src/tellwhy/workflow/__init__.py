"""State machines that take a model's place in the loop, and so share all that it does."""
