"""Pairing and measuring Ascend operator dumps: against a framework's ground truth, or against another device run."""
