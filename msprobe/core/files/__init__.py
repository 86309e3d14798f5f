"""Reading users' files safely, and writing ours whole or not at all."""
