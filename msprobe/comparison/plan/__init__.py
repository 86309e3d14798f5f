"""Deciding what is compared with what, and noting what only one side has."""
