"""Which operators a run has: its graph, and the dump files of each operator."""
