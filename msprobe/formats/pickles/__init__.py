"""Reading pickles as plain data, without running anything that they name."""
