"""Where NaN or infinity first appears."""
