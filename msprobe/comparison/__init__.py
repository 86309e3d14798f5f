"""Pairing the calls of two dumps, and measuring how far their tensors lie apart. It gives no verdict."""
