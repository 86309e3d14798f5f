"""Deciding whether a difference is rounding or a fault, and which call made it. `rules.py` is the place to start."""
