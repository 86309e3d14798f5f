"""The step at which two monitored runs part. Start at `rules.py`."""
