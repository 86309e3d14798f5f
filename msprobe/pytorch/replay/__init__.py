"""The engine that rebuilds a recorded call and runs it again. It runs in worker processes."""
