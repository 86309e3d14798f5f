"""Pairs of runs whose truth is known, and the score of msprobe's verdicts on them. `score.py` is the command."""

import sys
from pathlib import Path

# The scripts in faults/ import each other by bare names, since they also run in mindstudio-probe's environment.
sys.path.append(str(Path(__file__).parents[1] / "faults"))
