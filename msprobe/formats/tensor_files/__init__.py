"""One module for each tensor file format. To add a format, see `registry.py`."""
