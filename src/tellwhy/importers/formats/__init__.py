"""A reader for each format of record. `registry.py` lists them."""
