"""Running an unchanged script with recording switched on.

`run.py` starts the command. Each Python process of that command runs `startup/sitecustomize.py`, which calls
`process.py` once the script has imported PyTorch.
"""
