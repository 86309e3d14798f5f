"""Monitored runs: a few numbers for each tensor and step, with their readers and their writer."""
