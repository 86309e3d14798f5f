"""Reading a job folder's tasks and their times into one profile for each device."""

from pathlib import Path

import numpy as np

from msprobe.core.errors import UserError
from msprobe.profiler.framework import hwts
from msprobe.profiler.framework.sliced_files import find_job_files
from msprobe.profiler.framework.task_descriptions import read_description
from msprobe.profiler.profile_records import Platform, Profile
from msprobe.profiler.readers.timeline import ProfileBuilder, Tasks, Track
from msprobe.profiler.task_names import ascend_work


def read_job(job: Path) -> list[Profile]:
    profiles = []
    for device, files in find_job_files(job).items():
        framework = read_description(device, files)
        types = {operator.full_name: operator.type for operator in framework.operators}
        names: dict[str, int] = {}
        track, steps, first, step = Track(), [], None, 0
        marks = list(hwts.read_marks(files, framework.problems))
        for run in hwts.pair_marks(marks, framework):
            first = first or run.key
            step += run.key == first  # a graph begins each step with the same task
            track.add(run.start % 2**58 * 10, run.length / 100, names.setdefault(run.full_name, len(names)))
            steps.append(step)
        if not steps:
            raise UserError(
                f"{job} has no times for device {device}: its Framework.* files only name the tasks",
                remedy="copy the hwts.log.data.* files beside them, or list the tasks with msprobe profile framework",
            )
        profile = Profile(job, Platform.ASCEND, device=str(device), problems=framework.problems)
        if unnamed := sum(mark.is_end for mark in marks) - len(steps):
            profile.notes.append(f"{unnamed:,} tasks in the log of {job} have no name or no start, and were left out")
        builder = ProfileBuilder(profile, [ascend_work(name, types.get(name, "")) for name in names])
        builder.add(Tasks(*track.columns(), np.array(steps)))
        profiles.append(builder.finish())
    return profiles
