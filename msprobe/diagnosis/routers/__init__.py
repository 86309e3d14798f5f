"""Telling the tokens that rounding sent to other experts from those that a mixture of experts got wrong."""
