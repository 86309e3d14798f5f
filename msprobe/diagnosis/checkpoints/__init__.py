"""Judging the weights of two checkpoints, and saying what happened to those that differ."""
