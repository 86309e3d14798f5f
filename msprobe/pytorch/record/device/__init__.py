"""Summarising tensors that lie on an accelerator, with few launches and little memory."""
