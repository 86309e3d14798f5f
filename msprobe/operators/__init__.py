"""What msprobe knows of each operator, by its exact name."""
