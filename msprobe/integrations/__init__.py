"""Callbacks that start and step the recorder from inside a trainer. Each module needs its trainer's package."""
