"""The checking side of an online check. It judges what the sender's device computed, against float64."""

import logging
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from msprobe.capture.online import folders, sockets
from msprobe.capture.online.wire import Link, LinkError, timeout_seconds
from msprobe.config.config_json.schema import OnlineReplay
from msprobe.core.files.output import writing_into
from msprobe.core.text import printable
from msprobe.replay.online.received_step import ReceivedStep
from msprobe.replay.run_ut.check_dump import Choice, Score, check_calls
from msprobe.replay.run_ut.result_files import CheckTables
from msprobe.replay.workers import Replayer

log = logging.getLogger("msprobe")

Result = TypeVar("Result")
DAMAGED_MESSAGE_ERRORS = (KeyError, TypeError, ValueError, OverflowError, RecursionError)


class Receiver:
    """Each sender has a thread. The checks, one step at a time, and the files are the main thread's."""

    def __init__(self, settings: OnlineReplay, choice: Choice, replayer: Replayer, folder: Path, score: Score) -> None:
        self._settings, self._choice, self._replayer = settings, choice, replayer
        self._folder, self._score, self._pulse = folder, score, timeout_seconds() / 6
        self._work: SimpleQueue[tuple[Callable[[], object], Future[Any]]] = SimpleQueue()
        self._tables: dict[int, CheckTables] = {}
        self._awaited, self._done = set(settings.rank_list), set[int]()

    def run(self) -> list[Path]:
        """Until each rank has finished, or is lost. Returns the files."""
        listener = (folders if self._settings.nfs_path else sockets).Listener(self._settings)
        with writing_into(self._folder):
            scratch = tempfile.TemporaryDirectory(prefix=".online-", dir=self._folder, ignore_cleanup_errors=True)
        with closing(listener), scratch:
            log.info("waiting for calls at %s", listener.place)
            alone_for = 0.0
            while not self._done or self._awaited - self._done:
                if connect := listener.accept():
                    threading.Thread(target=self._serve, args=(connect, Path(scratch.name)), daemon=True).start()
                with suppress(Empty):
                    work, future = self._work.get_nowait()
                    future.set_result(work())
                alone_for = alone_for + 0.05 if self._done and self._done == set(self._tables) else 0.0
                if alone_for > timeout_seconds():
                    for rank in sorted(self._awaited - self._done):
                        self._admit(rank, [])
                        self._dismiss(rank, "it never connected")
        return [path for _, tables in sorted(self._tables.items()) for path in (tables.result, tables.details)]

    def _serve(self, connect: Callable[[], Link], scratch: Path) -> None:
        try:
            with closing(connect()) as link:
                hello = link.expect("hello")
                rank, peers = int(hello["rank"]), list(map(int, hello["ranks"]))
                if refusal := self._refusal(rank):
                    link.send({"kind": "refusal", "reason": f"that {refusal}"}, flush=True)
                    link.receive()  # a folder must stay until the sender has read this
                link.send({"kind": "welcome"}, flush=True)
                link.expect("ready")  # a shared folder may hold the hello of a run that is long dead
                if self._in_main_thread(partial(self._admit, rank, peers), link):
                    self._follow(link, rank, scratch)
        except (LinkError, *DAMAGED_MESSAGE_ERRORS) as error:
            log.warning("%s", printable(f"a connection was refused: {error}"))

    def _refusal(self, rank: int) -> str | None:
        if rank < 0 or (self._settings.rank_list and rank not in self._settings.rank_list):
            return f'rank {rank} is not in its "rank_list"'
        return f"rank {rank} has connected before" if rank in self._tables else None

    def _follow(self, link: Link, rank: int, scratch: Path) -> None:
        gap: str | None
        try:
            header, _ = link.receive()
            while header["kind"] == "step":
                with tempfile.TemporaryDirectory(dir=scratch) as folder:
                    step = ReceivedStep(header, Path(folder))
                    try:
                        header = step.fill(link)
                    finally:  # what did arrive may show why the sender died
                        answer = self._in_main_thread(partial(self._check, rank, step), link)
                if header["kind"] == "end":
                    if header.get("incomplete"):
                        gap = f"step {step.number}: {header['incomplete']!s:.300}"
                        self._in_main_thread(partial(self._note_gap, rank, gap), link)
                    link.send({"kind": "checked", **answer}, flush=True)
                    header, _ = link.receive()
            gap = header.get("incomplete") if header["kind"] == "bye" else f"{link.peer} sent a message out of turn"
            link.send({"kind": "closed"}, flush=True)
            with suppress(LinkError):
                link.receive()  # the sender leaves first
        except (LinkError, OSError) as error:
            gap = str(error)
        except DAMAGED_MESSAGE_ERRORS as error:
            gap = f"{link.peer} sent a damaged message ({error!r:.100})"
        self._in_main_thread(partial(self._dismiss, rank, gap and f"{gap!s:.300}"), link)

    def _in_main_thread(self, work: Callable[[], Result], link: Link) -> Result:
        future: Future[Result] = Future()
        self._work.put((work, future))
        while not wait([future], self._pulse).done:
            with suppress(LinkError):
                link.send({"kind": "alive"}, flush=True)
        return future.result()

    def _admit(self, rank: int, peers: list[int]) -> bool:
        if rank in self._tables:
            return False
        self._tables[rank] = CheckTables.create(self._folder, f"_rank{rank}")
        self._awaited.update(self._settings.rank_list or [rank, *peers])
        return True

    def _check(self, rank: int, step: ReceivedStep) -> dict[str, object]:
        calls, earlier = step.calls(), len(self._score.failures)
        check_calls(calls, self._choice, self._replayer, self._tables[rank], self._score, lead=f"step {step.number}: ")
        wrong = [name for name, _ in self._score.failures[earlier:]]
        self._score.failures[earlier:] = [
            (f"rank {rank}, step {step.number}: {name}", why) for name, why in self._score.failures[earlier:]
        ]
        summary = f"{len(wrong):,} wrong in {len(calls):,} calls" + "".join(f", first {name}" for name in wrong[:1])
        log.info("%s", printable(f"rank {rank}, step {step.number}: {summary}"))
        return {"summary": summary, "wrong": len(wrong)}

    def _note_gap(self, rank: int, reason: str) -> None:
        self._tables[rank].add_gap(reason)
        self._score.incomplete.append(f"rank {rank}: {reason}")

    def _dismiss(self, rank: int, gap: str | None) -> None:
        if gap:
            self._note_gap(rank, gap)
        self._done.add(rank)
