"""The commands of `msprobe parse`, and the shell around them."""
