"""`dump.json` and `debug.json`, with the `stack.json` and `construct.json` beside them."""

import json
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from msprobe.core.credentials import mask_source
from msprobe.core.errors import UserError
from msprobe.core.files.reading import read_bytes, regular_file_size
from msprobe.dump.model import FORMAT_VERSION, Call, Dump, Mode, ModuleSpan, Phase
from msprobe.dump.read.json_stream import JsonStream
from msprobe.dump.read.records import MAX_NESTING, RecordReader

MAX_JSON_BYTES = 4 << 30
_MAX_HEADER_BYTES = 1 << 16
_BEGINNING_BYTES = 1 << 20  # a few layers
_SETTINGS = ("task", "level", "framework", "environment", "config")
_NAME_A_DUMP = "name a dump.json or debug.json, or a folder that holds them"


def read_dump(
    path: Path, keep_record: Callable[[str, Any], None] | None = None, records: RecordReader | None = None
) -> Dump:
    """Read a dump's calls. A file that was cut off gives the calls ahead of the cut, and says so in `damage`."""
    text = _read_text(path)
    if not text:
        raise UserError(f"{path} is empty", remedy="copy it again, or record again and let the run finish its step")
    stream = JsonStream(text)
    records = records or RecordReader()
    header: dict[str, Any] = {}
    calls: dict[str, Call] = {}
    has_data, damage = False, None
    try:
        for key in stream.keys():  # noqa: SIM118 (not a dict)
            if key != "data":
                header[key] = stream.value()
                continue
            has_data = stream.is_at_object()
            for name, record in stream.items():
                call = records.read(name, record)
                if keep_record:
                    keep_record(name, record)
                if calls.setdefault(name, call) is not call:
                    raise UserError(f"{path} records {name} twice", remedy="record the dump again")
        stream.expect_end()
    except RecursionError:
        raise UserError(f"{path} nests values more than {MAX_NESTING} deep", remedy=_NAME_A_DUMP) from None
    except ValueError as error:
        if not has_data:
            cause = f"{path} is not a dump, or is cut off before its first call: {error}"
            raise UserError(cause, _NAME_A_DUMP) from None
        damage = f"{path} is cut off or damaged after {len(calls):,} calls ({error})"
    if not has_data:
        raise UserError(f'{path} is not a dump: it has no "data" key', remedy=_NAME_A_DUMP)

    version = header.get("format_version", FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format version {version!r:.40}, and this msprobe reads up to version {FORMAT_VERSION}",
            remedy="upgrade msprobe",
        )
    if not damage and header.get("incomplete"):
        damage = f"{path} ends after {len(calls):,} calls: {header['incomplete']!s:.300}"
    omitted, environment, config = header.get("omitted"), header.get("environment"), header.get("config")

    _number_parameter_gradients(calls.values())
    is_mindspore = any(kind.startswith("mindspore") for kind in records.tensor_types)
    return Dump(
        path,
        _mode(header.get("task"), records),
        list(calls.values()),
        tensor_folder=path.parent / "dump_tensor_data",  # `dump_data_dir` is stale once the dump has moved
        framework=str(header.get("framework") or ("mindspore" if is_mindspore else "pytorch")),
        level=str(header["level"]) if "level" in header else None,
        is_original_v1="framework" not in header,
        damage=damage,
        skipped=[f"in {path}, {what!s:.300}" for what in omitted] if isinstance(omitted, list) else [],
        environment=environment if isinstance(environment, dict) else None,
        config=config if isinstance(config, dict) else None,
        format_version=header.get("format_version"),
        has_edges=header.get("has_edges") is True,
        has_dtensors="torch.distributed.tensor.DTensor" in records.tensor_types,
        module_spans=header.get("module_spans"),
        is_isolated=is_isolated_run(config),
    )


def is_isolated_run(config: object) -> bool:
    """Say whether the `config` of a dump's header gave modules the inputs of a bench."""
    return isinstance(config, dict) and bool(config.get("load"))


def read_beginning(path: Path) -> tuple[list[Call], set[str]]:
    """Return a dump's first calls and the types of their tensors, or as many as can be read."""
    records, calls = RecordReader(), []
    with suppress(OSError, UserError, ValueError, RecursionError):
        size = min(regular_file_size(path), _BEGINNING_BYTES)
        with path.open("rb") as file:
            stream = JsonStream(file.read(size).decode("utf-8-sig", "surrogateescape"))
        for key in stream.keys():  # noqa: SIM118
            if key != "data":
                stream.value()
                continue
            for name, record in stream.items():
                calls.append(records.read(name, record))
    return calls, records.tensor_types


def is_idle(path: Path) -> bool:
    """Say whether this is the whole dump of a step in which nothing ran."""
    try:
        if path.stat().st_size > _MAX_HEADER_BYTES:
            return False
        dump = read_dump(path)
    except (OSError, UserError):
        return False
    return not (dump.calls or dump.damage or dump.skipped)


def _number_parameter_gradients(calls: Collection[Call]) -> None:
    """Count each module's `parameters_grad` from 0. Some versions of mindstudio-probe count on across steps."""
    firsts: dict[str, int] = {}
    for call in calls:
        if call.phase is Phase.PARAMETER_GRADIENTS:
            call.number -= firsts.setdefault(call.operator, call.number)


def read_settings(path: Path) -> dict[str, Any]:
    """Return the keys of a dump's header that say how it was recorded."""
    stream = JsonStream(_read_text(path))
    header: dict[str, Any] = {}
    try:
        for key in stream.keys():  # noqa: SIM118
            if key == "data" and header:
                return {key: header[key] for key in _SETTINGS if key in header}
            header[key] = stream.value()
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a dump: {error}", _NAME_A_DUMP) from None
    if "data" not in header:
        raise UserError(f'{path} is not a dump: it has no "data" key', remedy=_NAME_A_DUMP)
    return {key: header[key] for key in _SETTINGS if key in header}


def read_record(path: Path, name: str) -> Any:
    """Return one call as it was recorded, with the keys that `read_dump` drops. The file may be cut off after it."""
    stream = JsonStream(_read_text(path))
    for key in stream.keys():  # noqa: SIM118
        if key == "data":
            return next(record for other, record in stream.items() if other == name)
        stream.value()
    return None


def attach_stacks(dump: Dump, path: Path | None = None) -> None:
    """Give each call its stack, from `path` or from the `stack.json` beside the dump."""
    if path is not None and not os.path.exists(path):
        dump.notes.append(f"{path} does not exist, so the stack.json beside the dump stands in, if there is one")
        path = None
    stacks: dict[str, tuple[str, ...]] = {}
    for key, entry in read_optional_json(dump, path or dump.path.with_name("stack.json")).items():
        match entry:
            case [list(names), list(frames)]:  # from 8.x on, calls with the same stack share an entry
                stacks.update(dict.fromkeys(map(str, names), _masked(frames)))
            case list(frames):
                stacks[key] = _masked(frames)
    for call in dump.calls:
        call.stack = stacks.get(call.name, ())


def _masked(frames: list[Any]) -> tuple[str, ...]:
    """Mask the credentials in a stack's lines of source, which mindstudio-probe records as they are."""
    return tuple(map(mask_source, map(str, frames)))


def attach_parents(dump: Dump) -> None:
    """Give each call the module that encloses it, from the `construct.json` beside the dump."""
    parents = read_optional_json(dump, dump.path.with_name("construct.json"))
    for call in dump.calls:
        parent = parents.get(call.name)
        if type(parent) is list and parent:  # under Megatron, with the micro-step
            parent = parent[0]
        call.parent = parent if type(parent) is str else None


def read_module_spans(dump: Dump) -> list[ModuleSpan]:
    """Return the dump's module spans. The comparison works without them, so bad ones only add a note to the dump."""

    def tensors(keys: Any) -> list[Any]:
        return [None if key is None else (str(key[0]), tuple(map(int, key[1]))) for key in keys]

    spans: list[ModuleSpan] = []
    try:
        for entry in dump.module_spans or ():
            parent, first = entry["parent"], int(entry["first"])
            if parent is not None and not (type(parent) is int and 0 <= parent < len(spans)):
                raise ValueError
            inputs, outputs = tensors(entry["inputs"]), tensors(entry.get("outputs", ()))  # a call that raised has none
            end, parameters = int(entry.get("end", first)), dict(entry.get("parameters", {}))
            sources = {str(name): str(source) for name, source in parameters.items() if source}
            spans.append(ModuleSpan(str(entry["class"]), parent, first, end, inputs, outputs, sources))
    except (LookupError, OverflowError, TypeError, ValueError):
        dump.notes.append(f'the "module_spans" of {dump.path} are damaged, and were left out')
        return []
    return spans


def read_optional_json(dump: Dump, path: Path) -> dict[str, Any]:
    """Read a JSON object. The comparison works without these files, so a bad one only adds a note to the dump."""
    if not os.path.exists(path):
        return {}
    try:
        content = json.loads(_read_text(path))
    except UserError as error:
        dump.notes.append(error.cause)
    except (ValueError, RecursionError) as error:
        dump.notes.append(f"{path} is cut off or damaged, and was left out ({error})")
    else:
        if isinstance(content, dict):
            return content
        dump.notes.append(f"{path} holds no JSON object, and was left out")
    return {}


def _read_text(path: Path) -> str:
    # Bytes that are not UTF-8 stay as they are, so that names still find their files.
    return read_bytes(path, MAX_JSON_BYTES).decode("utf-8-sig", "surrogateescape")


def _mode(task: object, records: RecordReader) -> Mode:
    if task == "tensor" or (task != "statistics" and records.has_files):
        return Mode.TENSOR
    return Mode.CHECKSUM if records.has_checksums else Mode.STATISTICS
