"""Turning two runs that are laid out differently into one logical run each: one model, one batch, one row a token."""
