"""The commands that the original has beside `compare`, with its file formats."""
