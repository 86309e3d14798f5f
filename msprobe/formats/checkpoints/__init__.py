"""Reading checkpoints without a framework: which weights they hold, and where the pieces of each one lie."""
