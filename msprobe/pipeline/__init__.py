"""One comparison from its request to its files. `stages.py` has the order of the work."""
