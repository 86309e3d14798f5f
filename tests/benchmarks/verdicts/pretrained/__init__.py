"""Pairs of runs of pretrained models, with real rounding differences and, in some, one porting bug."""
