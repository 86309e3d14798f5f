"""Reading what profilers write, to tell where the time goes and where a port lost it."""
