"""Pairs of runs of one model that are laid out differently, each clean or with one planted fault.

`cases.py` lists the pairs, `record_cases.py` runs their jobs on gloo processes, `truth.py` checks without msprobe that
a pair is clean or faulty, and `scoring.py` holds msprobe's answer against that. The jobs are subclasses of `Program`.
"""
