"""The raw profiler files of MindSpore 0.5 to 1.1: which operator is which device task, and how long each ran."""
