from msprobe.cli.main import run

run()
