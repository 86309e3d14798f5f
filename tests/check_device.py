"""Run all that needs an accelerator, and print a report to send back.

    python tests/check_device.py cuda > report.txt      # or npu, or stand-in

It runs the recorder's tests on the device, compares the device with the CPU on real architectures, and measures the
cost of recording. It needs the `test` extra and transformers, downloads nothing, and exits with 1 if a part fails.
"""

import argparse
import platform
import subprocess
import sys
from pathlib import Path

import torch

TESTS = Path(__file__).resolve().parent
RECORDER_TESTS = [
    "device",
    "pytorch/test_debugger.py",
    *(f"pytorch/record/test_{name}.py" for name in ("changes_nothing", "edges", "main_gradients", "recorded_calls")),
    *(f"pytorch/record/test_{name}.py" for name in ("safe_recording", "unusual_code")),
]


def pytest_command(device):
    return ["-m", "pytest", "-q", "--tb=short", "--device", device, *(str(TESTS / name) for name in RECORDER_TESTS)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device")
    device = parser.parse_args().device
    cost = [TESTS / "benchmarks/record_cost.py", "--device", device, "--large"]
    parts = {
        "The recorder's tests": pytest_command(device),
        "The device against the CPU": [TESTS / "benchmarks/device_against_cpu.py", device],
        "The cost of recording": [TESTS / "benchmarks/device_launches.py"] if device == "stand-in" else cost,
    }
    print(f"Python {platform.python_version()}, PyTorch {torch.__version__}, {platform.platform()}")
    failed = []
    for title, command in parts.items():
        print(f"\n# {title}\n", flush=True)
        if subprocess.run([sys.executable, *command], cwd=TESTS.parent, stderr=subprocess.STDOUT).returncode:
            failed.append(title)
    print(f"\n# Failed: {'; '.join(failed)}" if failed else "\n# All parts have passed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
