"""`compare --replay`: computing the calls of a comparison again in PyTorch."""
