"""A user's own package. The stored runs name it, so it must stay as it is."""
