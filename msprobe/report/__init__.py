"""Results as files and text. The original's cell spellings live here alone."""
