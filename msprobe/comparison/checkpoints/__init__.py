"""Pairing the weights of two checkpoints, whatever their formats, names and forms. Start at `table.py`."""
