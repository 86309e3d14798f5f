"""Measuring how far paired tensors lie apart, from their files or from their statistics."""
