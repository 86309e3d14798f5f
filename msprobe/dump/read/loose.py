"""Loose tensor files as a dump: one saved value for each tensor, under its file's name and its key."""

import os
from collections.abc import Sequence

from msprobe.core.errors import UserError
from msprobe.core.pools.pool import Failure, Pool, Task
from msprobe.core.text import natural_order
from msprobe.dump.model import BareValue, Call, Constant, Dump, Format, Malformed, Mode, Phase, Role
from msprobe.dump.read.find_dumps import DumpFile


def read_loose(file: DumpFile, pool: Pool) -> Dump:
    paths = sorted(file.parts, key=natural_order)
    listings = dict(
        pool.run("msprobe.dump.read.describe_files:list_file", [Task((os.path.abspath(path),), 0) for path in paths])
    )
    dump = Dump(file.path, Mode.TENSOR, [], file.path, framework="", format=Format.LOOSE)
    tensors: list[tuple[BareValue, str | None, int]] = []
    unreadable: list[UserError] = []
    for index, path in enumerate(paths):
        listing = listings[index]
        if isinstance(listing, Malformed | Failure):
            reason, remedy = Malformed(listing.reason) if isinstance(listing, Failure) else listing
            unreadable.append(UserError(f"cannot read {path}: {reason}", remedy))
            continue
        if not listing:
            dump.skipped.append(f"{path} holds no tensor")
        for key, member in listing:
            place = path.relative_to(file.path).as_posix() if path != file.path else path.name if key is None else None
            name = ":".join(part for part in (place, key) if part is not None)
            value = BareValue(name, "", Role.OUTPUT, None, str(path), key=key)
            if type(member) is int:
                tensors.append((value, None, member))
            elif type(member) is Constant:
                value.content = member
            else:
                dump.skipped.append(f"{name} in {file.path} was not compared: {member.reason}")
                continue
            dump.calls.append(Call(name, "Saved", len(dump.calls), Phase.SAVED, [value]))
    if len(unreadable) == len(paths):
        raise unreadable[0]
    if unreadable:
        more = f"; nor {len(unreadable) - 1:,} more" if len(unreadable) > 1 else ""
        dump.damage = unreadable[0].cause + more
        dump.skipped += [error.cause for error in unreadable[1:]]
    describe_values(tensors, pool)
    return dump


def describe_values(tensors: Sequence[tuple[BareValue, str | None, int]], pool: Pool) -> None:
    """Set each value's `content` from its file. The tuples hold the value, its declared dtype and its bytes."""
    paths = [os.path.abspath(value.file or "") for value, _, _ in tensors]  # a cluster has other working folders
    tasks = [
        Task((path, value.key, dtype), size, (path,)) for path, (value, dtype, size) in zip(paths, tensors, strict=True)
    ]
    for index, result in pool.run("msprobe.dump.read.describe_files:describe_tensor", tasks):
        tensors[index][0].content = Malformed(result.reason) if isinstance(result, Failure) else result
