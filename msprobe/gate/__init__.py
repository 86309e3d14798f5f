"""For CI: a policy applied to a running comparison or to saved tables, and the outcome as JUnit XML."""
