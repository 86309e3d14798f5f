"""Receiving calls from a training run, and checking what its device computed against float64."""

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
from msprobe.replay.run_ut.check_dump import CheckTotals, check_calls
from msprobe.replay.run_ut.result_files import CheckTables
from msprobe.replay.workers import Replayer

log = logging.getLogger("msprobe")

Result = TypeVar("Result")
DAMAGED_MESSAGE_ERRORS = (KeyError, TypeError, ValueError, OverflowError, RecursionError)


class Receiver:
    """Serves each sender in a thread of its own. The main thread runs the checks and writes the files."""

    def __init__(self, settings: OnlineReplay, replayer: Replayer, folder: Path) -> None:
        self._settings, self._replayer, self._folder = settings, replayer, folder
        self._totals, self._heartbeat = CheckTotals(), timeout_seconds() / 6
        self._work: SimpleQueue[tuple[Callable[[], object], Future[Any]]] = SimpleQueue()
        self._tables: dict[int, CheckTables] = {}
        self._awaited, self._done = set(settings.rank_list), set[int]()

    def run(self) -> tuple[CheckTotals, list[Path]]:
        """Receive until each rank has finished or is lost, and return the totals and the result files."""
        listener = (folders if self._settings.nfs_path else sockets).Listener(self._settings)
        with writing_into(self._folder):
            scratch = tempfile.TemporaryDirectory(prefix=".online-", dir=self._folder, ignore_cleanup_errors=True)
        with closing(listener), scratch:
            log.info("waiting for calls at %s", listener.place)
            idle_seconds = 0.0
            while not self._done or self._awaited - self._done:
                if connect := listener.accept():
                    threading.Thread(target=self._serve, args=(connect, Path(scratch.name)), daemon=True).start()
                with suppress(Empty):
                    work, future = self._work.get_nowait()
                    future.set_result(work())
                idle_seconds = idle_seconds + 0.05 if self._done and self._done == set(self._tables) else 0.0
                if idle_seconds > timeout_seconds():
                    for rank in sorted(self._awaited - self._done):
                        self._add_rank(rank, [])
                        self._finish_rank(rank, "it never connected")
        files = [path for _, tables in sorted(self._tables.items()) for path in (tables.result, tables.details)]
        return self._totals, files

    def _serve(self, connect: Callable[[], Link], scratch: Path) -> None:
        try:
            with closing(connect()) as link:
                hello = link.expect("hello")
                rank, peers = int(hello["rank"]), list(map(int, hello["ranks"]))
                if refusal := self._why_refused(rank):
                    link.send({"kind": "refusal", "reason": f"that {refusal}"}, flush=True)
                    link.receive()  # a folder must stay until the sender has read this
                link.send({"kind": "welcome"}, flush=True)
                link.expect("ready")  # a shared folder may hold the hello of a run that is long dead
                if self._in_main_thread(partial(self._add_rank, rank, peers), link):
                    self._receive_steps(link, rank, scratch)
        except (LinkError, *DAMAGED_MESSAGE_ERRORS) as error:
            log.warning("%s", printable(f"a connection was refused: {error}"))

    def _why_refused(self, rank: int) -> str | None:
        if rank < 0 or (self._settings.rank_list and rank not in self._settings.rank_list):
            return f'rank {rank} is not in its "rank_list"'
        return f"rank {rank} has connected before" if rank in self._tables else None

    def _receive_steps(self, link: Link, rank: int, scratch: Path) -> None:
        gap: str | None
        try:
            header, _ = link.receive()
            while header["kind"] == "step":
                with tempfile.TemporaryDirectory(dir=scratch) as folder:
                    step = ReceivedStep(header, Path(folder))
                    try:
                        header = step.fill(link)
                    finally:  # what did arrive may show why the sender died
                        answer = self._in_main_thread(partial(self._check_step, rank, step), link)
                if header["kind"] == "end":
                    if header.get("incomplete"):
                        gap = f"step {step.number}: {header['incomplete']!s:.300}"
                        self._in_main_thread(partial(self._mark_incomplete, rank, gap), link)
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
        self._in_main_thread(partial(self._finish_rank, rank, gap and f"{gap!s:.300}"), link)

    def _in_main_thread(self, work: Callable[[], Result], link: Link) -> Result:
        future: Future[Result] = Future()
        self._work.put((work, future))
        while not wait([future], self._heartbeat).done:
            with suppress(LinkError):
                link.send({"kind": "alive"}, flush=True)
        return future.result()

    def _add_rank(self, rank: int, peers: list[int]) -> bool:
        if rank in self._tables:
            return False
        self._tables[rank] = CheckTables.create(self._folder, f"_rank{rank}")
        self._awaited.update(self._settings.rank_list or [rank, *peers])
        return True

    def _check_step(self, rank: int, step: ReceivedStep) -> dict[str, object]:
        calls, failures, place = step.calls(), self._totals.failures, f"step {step.number}: "
        earlier = len(failures)
        check_calls(calls, self._settings, self._replayer, self._tables[rank], self._totals, prefix=place)
        wrong = [name for name, _ in failures[earlier:]]
        failures[earlier:] = [(f"rank {rank}, {place}{name}", why) for name, why in failures[earlier:]]
        summary = f"{len(wrong):,} wrong in {len(calls):,} calls" + (f", first {wrong[0]}" if wrong else "")
        log.info("%s", printable(f"rank {rank}, {place}{summary}"))
        return {"summary": summary, "wrong": len(wrong)}

    def _mark_incomplete(self, rank: int, reason: str) -> None:
        self._tables[rank].mark_incomplete(reason)
        self._totals.incomplete.append(f"rank {rank}: {reason}")

    def _finish_rank(self, rank: int, gap: str | None) -> None:
        if gap:
            self._mark_incomplete(rank, gap)
        self._done.add(rank)
