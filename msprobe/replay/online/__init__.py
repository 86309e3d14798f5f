"""The checking side of an online check."""
