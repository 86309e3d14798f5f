"""The rules that judge one monitored run without a bench."""
