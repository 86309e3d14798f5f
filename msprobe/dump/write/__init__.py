"""Writing `dump.json` and the files beside it."""
