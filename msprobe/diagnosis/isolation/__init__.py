"""Judging a run in which modules were given the bench's inputs, so that only their own errors are left."""
