"""Judging the gradients that the optimizer gets, which are sums over micro-batches and ranks."""
