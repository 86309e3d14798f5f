"""Running a comparison: `job` sets up its workers and files, and `stages` has the order of the work."""
