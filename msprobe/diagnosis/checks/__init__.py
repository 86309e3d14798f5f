"""Checks for particular kinds of difference: arguments, forms, ties, one-sided calls and weights."""
