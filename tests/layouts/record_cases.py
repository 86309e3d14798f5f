"""Records the jobs of some cases.

python -m layouts.record_cases FOLDER LEVEL TASK[,TASK] CASE ...
"""

import sys
import warnings
from pathlib import Path

from layouts.case import jobs_of
from layouts.cases import CASES
from layouts.convolution import BatchNormTraining, ImageTraining
from layouts.faults import FAULTS
from layouts.inference import Decoding, Generation, OnePass
from layouts.megatron_style import MegatronTraining
from layouts.recording import record_jobs
from layouts.server import Serving
from layouts.training import Pipelining, Training

PROGRAMS = {
    "training": Training,
    "pipelining": Pipelining,
    "megatron": MegatronTraining,
    "images": ImageTraining,
    "images_batch_norm": BatchNormTraining,
    "one_pass": OnePass,
    "decoding": Decoding,
    "generation": Generation,
    "serving": Serving,
}


def make_program(job):
    program = PROGRAMS[job.program](job)
    if job.fault:
        FAULTS[job.fault](program)
    return program


def main(root, level, tasks, *names):
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # of writes into the logits, which no job makes
    record_jobs(jobs_of(CASES, names), make_program, Path(root), tasks.split(","), level)


if __name__ == "__main__":
    main(*sys.argv[1:])
