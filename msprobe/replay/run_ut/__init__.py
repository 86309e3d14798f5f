"""`run_ut` and `api_precision_compare`: checking every call of one dump on a device."""
