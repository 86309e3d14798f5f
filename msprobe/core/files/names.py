"""The names of the files that both dumps and monitored runs have."""

SETUP_FILE = "setup.json"
