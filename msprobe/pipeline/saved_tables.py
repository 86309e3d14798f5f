"""Saving each judgement of a table as it is made, so that `--resume` need not make it again."""

import os
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from msprobe.comparison.measure.resume import ResumeFolder
from msprobe.comparison.packing import pack, require_plain_records, unpack
from msprobe.core.pools.pool import DEFAULT_TIMEOUT
from msprobe.core.pools.remembering import digest
from msprobe.diagnosis.one_rank import Briefing
from msprobe.pipeline.dump_stamps import DumpStamp, tensor_folder_of
from msprobe.pipeline.table_job import PackedResult, TableJob

FORMAT_VERSION = 1


class SavedTables:
    """The judgements of one run. Each is named by all that it depends on, so one that is found is still right."""

    def __init__(self, folder: ResumeFolder) -> None:
        self._folder = folder
        self._history = ""  # stands for all judgements that a briefing may have been made from

    def path_for(self, job: TableJob, briefing: Briefing, stamp: DumpStamp) -> Path:
        request = replace(job.request, jobs=None, timeout=DEFAULT_TIMEOUT, resumes=False)
        options = request, job.pair, job.pairing.plan.stale, job.wanted, job.review and job.review.policy
        place = briefing.number, briefing.rank_count, briefing.series, job.has_neighbouring_steps
        subject = FORMAT_VERSION, *map(digest, options), place, stamp.digest, self._history
        return self._folder.claim(tensor_folder_of(job.pair.target or job.request.target), subject)

    def add_to_history(self, paths: list[Path], are_repeatable: bool) -> None:
        """Note a group of judgements that later briefings are made from."""
        self._history = digest([path.name for path in paths]) if are_repeatable else os.urandom(16).hex()

    def save(self, path: Path, result: PackedResult) -> None:
        content = pack(result)
        with suppress(OSError):  # a full disk is reported when the results are written
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(_checksum(content) + content)

    def load(self, path: Path) -> PackedResult | None:
        """Return a judgement of an earlier run, or None unless it is there, whole, and nothing but records."""
        if not self._folder.resumes:
            return None
        try:
            content = path.read_bytes()
            if content[:8] != _checksum(content := content[8:]):
                return None
            require_plain_records(content)
            result: PackedResult = unpack(content)
            for part in filter(None, (*result.record, result.report, result.table, result.measurements)):
                require_plain_records(part)
        except Exception:  # a pickle that we did not write can raise anything
            return None
        return result if type(result) is PackedResult else None


def _checksum(content: bytes) -> bytes:
    return b"%08x" % zlib.crc32(content)
