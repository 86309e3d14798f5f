"""Finding a job's files, each kind of which is cut into numbered slices."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from msprobe.core.errors import UserError
from msprobe.core.files.reading import reading_from

GRAPH, TASK, POINT, HWTS = "graph_desc_info", "task_desc_info", "point", "hwts"
_PLACE = r"\.(?P<device>[0-9]{1,9})(\.(?P<job>.+))?\.slice_(?P<slice>[0-9]{1,9})"
_FRAMEWORK = re.compile(rf"Framework\.(host\.)?(?P<vm>vm[._])?(?P<kind>{GRAPH}|{TASK}|{POINT})[^.]*{_PLACE}")
_HWTS = re.compile(rf"(?P<kind>{HWTS})(?P<vm>)\.log\.data\.45\.dev\.profiler_default_tag{_PLACE}")
_BINARY = re.compile(rf"Framework\.(hash_dic|step_info|tensor_data_info){_PLACE}")

Slices = dict[int, Path]


@dataclass(slots=True)
class DeviceFiles:
    by_kind: defaultdict[str, list[Slices]] = field(default_factory=lambda: defaultdict(list))  # one for each folder
    back_ends: set[str] = field(default_factory=set)


def is_framework_file(name: str) -> bool:
    return bool(_FRAMEWORK.fullmatch(name) or _BINARY.fullmatch(name))


def find_job_files(job: Path) -> dict[int, DeviceFiles]:
    """Find each device's files: in the job's folder or else its `data`, and in `../container/DEVICE/data`."""
    if not job.is_dir():
        what = "is a file" if job.exists() else "does not exist"
        raise UserError(f"{job} {what}", remedy="name the job's folder, such as JOBABCDEFG")
    whole = Path(os.path.abspath(job))
    devices: defaultdict[int, DeviceFiles] = defaultdict(DeviceFiles)
    folders = [job, job / "data", *sorted(whole.parent.glob("container/*/data"))]
    for place, folder in enumerate(folders):
        found: defaultdict[tuple[int, str], Slices] = defaultdict(dict)
        earlier = {(device, kind == HWTS) for device, files in devices.items() for kind in files.by_kind}
        for path, match in _match_files(folder, whole.name if place > 1 else None):
            device, kind = int(match["device"]), match["kind"]
            if place == 1 and (device, kind == HWTS) in earlier:
                continue
            if (other := found[device, kind].setdefault(int(match["slice"]), path)) is not path:
                raise UserError(f"{other} and {path.name} are the same slice", remedy="keep one job in each folder")
            if kind != HWTS:
                devices[device].back_ends.add("vm" if match["vm"] else "ge")
        for (device, kind), slices in found.items():
            devices[device].by_kind[kind].append(dict(sorted(slices.items())))
    described = {device: files for device, files in sorted(devices.items()) if files.back_ends}
    if not described:
        raise UserError(
            f"there is no Framework.* file in {job}, in its data folder, or for it in {whole.parent / 'container'}",
            remedy="name the job's folder; for today's profiler files, use msprobe profile summary",
        )
    return described


def choose_devices(job: Path, device: int | None) -> dict[int, DeviceFiles]:
    """Return the files of one device, or of all for None."""
    found = find_job_files(job)
    if device is not None and device not in found:
        raise UserError(f"{job} has no files of device {device}", remedy=f"choose among {', '.join(map(str, found))}")
    return found if device is None else {device: found[device]}


def binary_file_error(path: Path) -> UserError:
    return UserError(
        f"{path} is one of the binary Framework files of MindSpore 1.6 and later, which msprobe does not read",
        remedy="export the profile with that release, and give its CSV files to msprobe profile summary",
    )


def _match_files(folder: Path, job: str | None) -> Iterator[tuple[Path, re.Match[str]]]:
    with reading_from(folder):
        names = sorted(os.listdir(folder)) if folder.is_dir() else []
    for name in names:
        match = _FRAMEWORK.fullmatch(name) or _HWTS.fullmatch(name) or _BINARY.fullmatch(name)
        if match and job in (None, match["job"]):
            if match.re is _BINARY:
                raise binary_file_error(folder / name)
            yield folder / name, match
