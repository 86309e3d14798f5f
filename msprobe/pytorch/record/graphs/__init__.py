"""Recording modules inside captured graphs, for `AclGraphDumper`."""
