"""What becomes of a recorded call. There is one class for each task of `config.json`."""
