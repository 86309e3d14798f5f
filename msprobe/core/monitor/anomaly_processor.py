"""The module that mindstudio-probe's users run with `python -m` to find the earliest alerts of `TrainerMon`."""

import sys

from msprobe.cli.anomaly_processor import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
