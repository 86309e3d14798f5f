"""For each tensor of an operator, the one of the bench that should hold the same values."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msprobe.ascend.compare.fitting import Fitted, by_default, ground_truth, like_ground_truth
from msprobe.ascend.compare.operator_records import OperatorValue
from msprobe.ascend.compare.operator_request import NetworkOptions
from msprobe.ascend.files.device_tensor import DeviceTensor
from msprobe.ascend.files.layout_scripts import LayoutScripts
from msprobe.ascend.files.slices import join_slices, read_operator
from msprobe.ascend.graph.fusion import Graph, Node, Output, Port
from msprobe.ascend.graph.operator_files import OperatorFiles
from msprobe.comparison.results import Row
from msprobe.core.dtypes import DEQUANTIZED
from msprobe.core.errors import TensorFileError
from msprobe.dump.model import Malformed, Role, Tensor


class Found(NamedTuple):
    path: Path
    operator: str
    slot: str
    tensor: DeviceTensor | None = None  # None for ground truth
    damage: Malformed | None = None


class Side:
    """One side's tensors, whose headers are read as they are needed."""

    def __init__(self, files: OperatorFiles) -> None:
        self.files, self.is_device = files, bool(files.dumps)
        self.unjoined_inputs: set[str] = set()
        self._read: dict[str, dict[str, Found]] = {}

    def tensors(self, operator: str) -> dict[str, Found]:
        """By slot. A file whose header is damaged stands as one output."""
        key = self.files.key_of(operator)
        if key is None:
            return {}
        if key not in self._read:
            self._read[key] = {found.slot: found for found in self._load(key)}
        return self._read[key]

    def at(self, operator: str, slot: str) -> Found | None:
        tensors = self.tensors(operator)
        return tensors.get(slot) or next((found for found in tensors.values() if found.damage), None)

    def _load(self, key: str) -> Iterable[Found]:
        if not self.is_device:
            return [Found(path, key, f"output.{index}") for index, path in sorted(self.files.truths[key].items())]
        files = self.files.dumps[key]
        path, dumps = files[0].path, []
        try:
            for path, name in files:
                dumps.append(read_operator(str(path), name))
            is_joined = self.files.joins_slices and files[0].name.is_slice
            dump = join_slices(dumps) if is_joined else dumps[-1]
        except (TensorFileError, OSError) as error:
            return [Found(path, key, "output.0", damage=_malformed(error))]
        if dumps[0].inputs and not dump.inputs:
            self.unjoined_inputs.add(key)
        return [Found(path, key, slot, tensor) for slot, tensor in dump.tensors().items()]


class Rules(NamedTuple):
    graph: Graph | None = None
    quantization: Graph | None = None  # from the graph's framework one step further back
    bench_graph: Graph | None = None


class Partners:
    def __init__(self, bench: Side, rules: Rules, options: NetworkOptions) -> None:
        self.remarks: list[str] = []
        self.shortened = 0
        self.taken: set[tuple[str, str]] = set()  # the bench's tensors, by operator and slot
        self.by_name = bench.is_device and rules.bench_graph is None
        self._bench, self._rules, self._limit = bench, rules, options.max_elements
        self._scripts = LayoutScripts(options.layout_scripts) if options.layout_scripts else None
        nodes = rules.bench_graph.nodes if rules.bench_graph else ()
        self._makers = {  # the first: those that follow it with the same origin only cast it
            output.origin: (node.name, index) for node in reversed(nodes) for index, output in enumerate(node.outputs)
        }

    def row(self, node: Node, own: Found) -> Row:
        name = f"{node.name}:{own.slot.replace('.', ':')}"
        target = _blank(name, own)
        partner, declared, target.remark = self._find(node, own)
        if partner is None:
            self._fill(target, own, self._alone)
            return Row(target, None)
        self.taken.add((partner.operator, partner.slot))
        bench = _blank(f"{partner.operator}:{partner.slot.replace('.', ':')}", partner)
        theirs = self._fill(bench, partner, partial(self._alone, other=own.tensor))
        if theirs and own.tensor and not partner.tensor:
            tensor, shape = own.tensor, theirs.shape
            ours = self._fill(target, own, lambda _: like_ground_truth(tensor, declared, shape, self._scripts))
        else:
            ours = self._fill(target, own, partial(self._alone, other=partner.tensor))
        if ours and theirs:
            theirs = theirs if self.by_name else theirs.flattened_like(ours)
            if self._limit and ours.shape == theirs.shape and math.prod(ours.shape) > self._limit:
                ours, theirs = ours.first(self._limit), theirs.first(self._limit)
                self.shortened += 1
            _give(target, ours, DEQUANTIZED.name if declared.is_dequantized and not ours.dtype.is_exact else None)
            _give(bench, theirs)
            if ours.remark:
                self.remarks.append(f"{name}: {ours.remark}")
        return Row(target, bench)

    def of_outputs(self, node: Node) -> list[Found]:
        origins = [output.origin for output in node.outputs if output.origin and not output.is_quantized]
        return list(filter(None, map(self._look_up, origins)))

    def untaken(self, nodes: list[Node] | None) -> list[str]:
        """What the bench has for their outputs, and no row took. Without a graph to tell, all that no row took."""
        everything = (found for key in self._bench.files.truths for found in self._bench.tensors(key).values())
        offered = everything if nodes is None else (found for node in nodes for found in self.of_outputs(node))
        places = dict.fromkeys((found.operator, found.slot) for found in offered)
        return [
            f"{operator}:{slot.replace('.', ':')}" for operator, slot in places if (operator, slot) not in self.taken
        ]

    def _find(self, node: Node, own: Found) -> tuple[Found | None, Output, str]:
        """The partner and what the graph says of it, or else why there is none."""
        if self.by_name:
            return self._bench.at(node.name, own.slot), Output(None), "the bench's operator has no such tensor"
        is_quantized_work = any(output.is_quantized or output.is_dequantized for output in node.outputs)
        is_quantized_operand = is_quantized_work and own.tensor and "int" in own.tensor.dtype_name
        for depth, source in enumerate(self._sources(node, own)):
            if (source.is_quantized or is_quantized_operand) and not self._bench.is_device:
                return None, source, "it is quantised, and is checked once it has been dequantised"
            partner = self._look_up(source.origin) if source.origin else None
            if partner and not (depth and _changes_kind(own, partner)):
                return partner, source, ""
        return None, Output(None), "it has no ground truth"

    def _sources(self, node: Node, own: Found) -> Iterable[Output]:
        if self._rules.graph:
            return self._rules.graph.sources(node, own.slot)
        side, _, index = own.slot.partition(".")
        origin = own.tensor.origin if own.tensor else None
        return [Output(origin), Output((node.name, int(index)))][origin is None :] if side == "output" else []

    def _look_up(self, origin: Port) -> Found | None:
        port = self._rules.quantization.earlier(origin) if self._rules.quantization else origin
        if self._rules.bench_graph:
            port = self._makers.get(port) if port else None
        return self._bench.at(port[0], f"output.{port[1]}") if port else None

    def _alone(self, found: Found, other: DeviceTensor | None = None) -> Fitted:
        if found.tensor:
            return by_default(found.tensor, other, self._scripts)
        return ground_truth(
            found.path, other.dtype if other and other.dtype_name.startswith(("bf", "float8")) else None
        )

    def _fill(self, value: OperatorValue, found: Found, fit: Callable[[Found], Fitted]) -> Fitted | None:
        if found.damage:
            return None
        try:
            fitted = fit(found)
        except (TensorFileError, OSError) as error:
            value.content = _malformed(error)
            return None
        _give(value, fitted)
        return fitted


def _blank(name: str, found: Found) -> OperatorValue:
    role = Role.OUTPUT if found.slot.startswith("output") else Role.INPUT
    key = found.slot if found.tensor else None
    return OperatorValue(name, found.slot, role, found.damage, str(found.path), key=key, device=found.tensor)


def _give(value: OperatorValue, fitted: Fitted, judged_as: str | None = None) -> None:
    value.opener, value.layout, value.dtype = fitted.opener, fitted.layout, fitted.dtype.name
    value.content = Tensor(judged_as or fitted.dtype.name, fitted.shape)


def _changes_kind(own: Found, before_cast: Found) -> bool:
    """A cast between integers and floats changes values by more than rounding."""
    try:
        theirs = before_cast.tensor or ground_truth(before_cast.path, None)
        return own.tensor is not None and own.tensor.dtype.is_exact != theirs.dtype.is_exact
    except (TensorFileError, OSError):  # its row will say so
        return False


def _malformed(error: TensorFileError | OSError) -> Malformed:
    return (
        Malformed(error.strerror or str(error)) if isinstance(error, OSError) else Malformed(error.cause, error.remedy)
    )
