"""Score msprobe's verdicts on the pairs of tests/layouts, whose two sides are laid out differently.

    python tests/benchmarks/layout_hit_rate.py [CASE ...]

Exits with 1 unless no clean pair raises an alarm, and every fault is named first.
"""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ.setdefault("MSPROBE_LOG_LEVEL", "3")

from benchmarks.layout_scores import score_from_command_line
from layouts.cases import CASES
from layouts.scoring import record_cases

if __name__ == "__main__":
    score_from_command_line(__doc__, CASES, record_cases)
