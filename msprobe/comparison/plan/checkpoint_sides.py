"""Deciding whether two paths are compared as checkpoints."""

from msprobe.comparison.request import Request
from msprobe.core.errors import UserError
from msprobe.core.files.reading import require_existing
from msprobe.formats.checkpoints.find import FoundCheckpoint, find_checkpoint


def find_checkpoints(request: Request) -> tuple[FoundCheckpoint, FoundCheckpoint] | None:
    """Return both sides if one is clearly a checkpoint, and the other may be one. None leaves them to `find_dumps`."""
    if request.matching.files or request.matching.stamped:  # these pair loose files by their names
        return None
    target, bench = find_checkpoint(request.target), find_checkpoint(request.bench)
    if target and bench:
        return (target, bench) if target.is_certain or bench.is_certain else None
    found, own, other = (target, request.target, request.bench) if target else (bench, request.bench, request.target)
    if found and not found.is_loose_too:
        require_existing(other)
        raise UserError(f"{own} is a checkpoint, and {other} is none", remedy="name two of the same kind")
    return None
