"""The fixed thresholds of `msaccucmp.py compare`. They fill its columns and its advice, and decide no verdict."""

FLOAT16_MAX = 65504  # the column OverFlow says YES for a float16 tensor that reaches this
MIN_COSINE = 0.99  # `-advisor` names the first tensor whose cosine similarity is lower
PRINTED_AS_ZERO = 0.001  # the column StandardDeviation shows a smaller mean or deviation as 0
