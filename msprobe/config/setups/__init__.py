"""Reading how a run was set up: from its recording, a launch script, a log, or a YAML or JSON file."""
