"""Ascend operator dumps as a reader for the comparer: against ground truth, or against another run of a device."""
