"""An import path of the original."""
