"""Recording, as far as it needs no framework: steps, ranks, filters, call numbers and files."""
