"""The folder that `msprobe record` puts on `PYTHONPATH`. Whatever lies here hides a script's module of that name."""
