"""What `msprobe parse` finds out about single tensors, records and calls."""
