"""Profiles as tables: for the terminal, Excel, CSV, JSON and HTML."""
