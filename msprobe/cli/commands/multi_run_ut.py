"""`msprobe multi_run_ut`: `run_ut` with a worker for each CPU, up to 8."""

from functools import partial

from msprobe.cli.commands import run_ut

add_arguments = partial(run_ut.add_arguments, workers=None)
run = run_ut.run
