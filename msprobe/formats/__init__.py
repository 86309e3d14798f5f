"""Tensor files as arrays, without the frameworks that wrote them."""
