"""Sending calls from a training process to a checking one."""
