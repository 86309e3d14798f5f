"""A call's own error: what is left when its result is held against a reference, computed from its own inputs."""
