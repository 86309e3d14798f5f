"""The recorder's `config.json`: its keys, their checks, and a file to start from."""
