"""Generated faults: one kernel goes wrong in the middle of a small network."""
