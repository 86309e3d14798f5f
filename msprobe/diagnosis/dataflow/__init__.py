"""Which earlier tensors each row comes from, and the errors that these pass on."""
