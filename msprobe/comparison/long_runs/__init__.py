"""Pairing and measuring two monitored runs, a block of steps at a time."""
