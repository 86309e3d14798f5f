"""Giving modules the inputs and gradients that a bench has recorded, while the target runs."""
