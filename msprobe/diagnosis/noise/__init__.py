"""How much error a call's inputs and its own rounding explain."""
