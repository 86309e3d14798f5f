"""Finding out how a run is laid out over its ranks. Nothing here imports a library or starts a collective."""
