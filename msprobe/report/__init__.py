"""Results as files and text. The columns of the result table are in `sheets/columns.py`."""
