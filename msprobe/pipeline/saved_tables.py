"""Saving each judgement of a table as it is made, so that `--resume` need not make it again.

A judgement is a pickle, which can run code, and others may be able to write into the output folder. So each file is
signed with a key that only the user can read, and nothing is unpickled unless its signature is right.
"""

import hmac
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from msprobe.comparison.measure.resume import ResumeFolder
from msprobe.comparison.packing import pack, unpack
from msprobe.core.errors import UserError
from msprobe.core.files.reading import read_bytes
from msprobe.core.pools.pool import DEFAULT_TIMEOUT
from msprobe.core.pools.remembering import digest
from msprobe.diagnosis.one_rank import Briefing
from msprobe.pipeline.dump_stamps import DumpStamp, tensor_folder_of
from msprobe.pipeline.table_job import PackedResult, TableJob

FORMAT_VERSION = 2
_SIGNATURE_BYTES = 32
_MAX_BYTES = 4 << 30


class SavedTables:
    """The judgements of one run. Each is named by all that it depends on, so one that is found is still right."""

    def __init__(self, folder: ResumeFolder, key: bytes) -> None:
        self._folder, self._key = folder, key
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
            path.write_bytes(self._signature(path, content) + content)

    def load(self, path: Path) -> PackedResult | None:
        """Return a judgement of an earlier run, or None unless it is there, whole, and signed by this user."""
        if not self._folder.resumes:
            return None
        try:
            saved = read_bytes(path, _MAX_BYTES)
        except UserError:
            return None
        signature, content = saved[:_SIGNATURE_BYTES], saved[_SIGNATURE_BYTES:]
        return unpack(content) if hmac.compare_digest(signature, self._signature(path, content)) else None

    def _signature(self, path: Path, content: bytes) -> bytes:
        """Sign the name too, so that the judgement of one table cannot stand for that of another."""
        signer = hmac.new(self._key, f"{path.name}/".encode(), "sha256")
        signer.update(content)
        return signer.digest()
