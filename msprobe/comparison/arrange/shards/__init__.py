"""Logical tensors as lazy views of their pieces: the ways to put them together, and the choice among these."""
