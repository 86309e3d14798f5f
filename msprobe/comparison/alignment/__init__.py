"""Pairing the target's calls and values with the bench's."""
