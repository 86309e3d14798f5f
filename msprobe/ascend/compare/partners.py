"""Finding the partner of each tensor of an operator: the tensor of the bench that should hold the same values."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msprobe.ascend.compare.fitting import Fitted, in_default_layout, like_ground_truth, locate_ground_truth
from msprobe.ascend.compare.operator_records import OperatorValue
from msprobe.ascend.compare.operator_request import NetworkOptions
from msprobe.ascend.files.device_tensor import DeviceTensor
from msprobe.ascend.files.layout_scripts import find_layout_scripts
from msprobe.ascend.files.slices import join_slices, read_operator
from msprobe.ascend.graph.fusion import Graph, Node, Output, Port
from msprobe.ascend.graph.operator_files import OperatorFiles
from msprobe.comparison.results import Row
from msprobe.core.dtypes import DEQUANTIZED
from msprobe.core.errors import TensorFileError
from msprobe.dump.model import Malformed, Role, Tensor


class SlotTensor(NamedTuple):
    path: Path
    operator: str
    slot: str
    tensor: DeviceTensor | None = None  # None for ground truth
    damage: Malformed | None = None


class DumpSide:
    """One side's tensors, whose headers are read as they are needed."""

    def __init__(self, files: OperatorFiles) -> None:
        self.files, self.is_device = files, bool(files.dumps)
        self.unjoined_inputs: set[str] = set()
        self._read: dict[str, dict[str, SlotTensor]] = {}

    def tensors(self, operator: str) -> dict[str, SlotTensor]:
        """Return an operator's tensors by slot. A file whose header is damaged counts as one output."""
        key = self.files.key_of(operator)
        if key is None:
            return {}
        if key not in self._read:
            self._read[key] = {found.slot: found for found in self._load(key)}
        return self._read[key]

    def at(self, operator: str, slot: str) -> SlotTensor | None:
        tensors = self.tensors(operator)
        return tensors.get(slot) or next((found for found in tensors.values() if found.damage), None)

    def _load(self, key: str) -> Iterable[SlotTensor]:
        if not self.is_device:
            return [SlotTensor(path, key, f"output.{index}") for index, path in sorted(self.files.truths[key].items())]
        files = self.files.dumps[key]
        path, dumps = files[0].path, []
        try:
            for path, name in files:
                dumps.append(read_operator(str(path), name))
            is_joined = self.files.joins_slices and files[0].name.is_slice
            dump = join_slices(dumps) if is_joined else dumps[-1]
        except (TensorFileError, OSError) as error:
            return [SlotTensor(path, key, "output.0", damage=Malformed.from_error(error))]
        if dumps[0].inputs and not dump.inputs:
            self.unjoined_inputs.add(key)
        return [SlotTensor(path, key, slot, tensor) for slot, tensor in dump.tensors().items()]


class Graphs(NamedTuple):
    target: Graph | None = None
    quantization: Graph | None = None  # leads from the quantised model back to the unquantised one
    bench: Graph | None = None


class Partners:
    def __init__(self, bench: DumpSide, graphs: Graphs, options: NetworkOptions) -> None:
        self.remarks: list[str] = []
        self.shortened = 0
        self.taken: set[tuple[str, str]] = set()  # the bench's tensors, by operator and slot
        self.by_name = bench.is_device and graphs.bench is None
        self.bench, self.graphs, self._limit = bench, graphs, options.max_elements
        self._scripts = find_layout_scripts(options.layout_scripts)
        nodes = graphs.bench.nodes if graphs.bench else ()
        self._producers = {  # the first with each origin, since later ones only cast its output
            output.origin: (node.name, index) for node in reversed(nodes) for index, output in enumerate(node.outputs)
        }

    def pair_tensor(self, node: Node, own: SlotTensor) -> Row:
        target = _new_value(node.name, own)
        partner, declared, target.remark = self._find_partner(node, own)
        if partner is None:
            self._fit_into(target, own, self._fit_alone)
            return Row(target, None)
        self.taken.add((partner.operator, partner.slot))
        bench = _new_value(partner.operator, partner)
        reference = self._fit_into(bench, partner, partial(self._fit_alone, other=own.tensor))
        if reference and own.tensor and not partner.tensor:
            tensor, shape = own.tensor, reference.shape
            fitted = self._fit_into(target, own, lambda _: like_ground_truth(tensor, declared, shape, self._scripts))
        else:
            fitted = self._fit_into(target, own, partial(self._fit_alone, other=partner.tensor))
        if fitted and reference:
            reference = reference if self.by_name else reference.reshaped_like(fitted)
            if self._limit and fitted.shape == reference.shape and math.prod(fitted.shape) > self._limit:
                fitted, reference = fitted.first_elements(self._limit), reference.first_elements(self._limit)
                self.shortened += 1
            is_dequantized = declared.is_dequantized and not fitted.dtype.is_exact
            _set_content(target, fitted, DEQUANTIZED.name if is_dequantized else None)
            _set_content(bench, reference)
            if fitted.remark:
                self.remarks.append(f"{target.name}: {fitted.remark}")
        return Row(target, bench)

    def find_for_outputs(self, node: Node) -> list[SlotTensor]:
        origins = [output.origin for output in node.outputs if output.origin and not output.is_quantized]
        return list(filter(None, map(self._look_up, origins)))

    def unpaired(self, nodes: list[Node] | None) -> list[str]:
        """Name the bench's tensors that no row took: those for the outputs of `nodes`, or all if that is None."""
        everything = (found for key in self.bench.files.truths for found in self.bench.tensors(key).values())
        offered = everything if nodes is None else (found for node in nodes for found in self.find_for_outputs(node))
        places = dict.fromkeys((found.operator, found.slot) for found in offered)
        return [tensor_name(*place) for place in places if place not in self.taken]

    def _find_partner(self, node: Node, own: SlotTensor) -> tuple[SlotTensor | None, Output, str]:
        """Return the partner, what the graph says of the tensor, and the reason if there is no partner."""
        if self.by_name:
            return self.bench.at(node.name, own.slot), Output(None), "the bench's operator has no such tensor"
        is_quantized_work = any(output.is_quantized or output.is_dequantized for output in node.outputs)
        is_quantized_operand = is_quantized_work and own.tensor and "int" in own.tensor.dtype_name
        for depth, source in enumerate(self._sources(node, own)):
            if (source.is_quantized or is_quantized_operand) and not self.bench.is_device:
                return None, source, "it is quantised, and is checked once it has been dequantised"
            partner = self._look_up(source.origin) if source.origin else None
            if partner and not (depth and _is_cast_across_kinds(own, partner)):
                return partner, source, ""
        return None, Output(None), "it has no ground truth"

    def _sources(self, node: Node, own: SlotTensor) -> Iterable[Output]:
        if self.graphs.target:
            return self.graphs.target.sources(node, own.slot)
        side, _, index = own.slot.partition(".")
        origin = own.tensor.origin if own.tensor else None
        ports = (origin, (node.name, int(index))) if side == "output" else ()
        return [Output(port) for port in ports if port]

    def _look_up(self, origin: Port) -> SlotTensor | None:
        port = self.graphs.quantization.before_quantization(origin) if self.graphs.quantization else origin
        if self.graphs.bench:
            port = self._producers.get(port) if port else None
        return self.bench.at(port[0], f"output.{port[1]}") if port else None

    def _fit_alone(self, found: SlotTensor, other: DeviceTensor | None = None) -> Fitted:
        if found.tensor:
            return in_default_layout(found.tensor, other, self._scripts)
        likely = other.dtype if other and other.dtype_name.startswith(("bf", "float8")) else None
        return locate_ground_truth(found.path, likely)

    def _fit_into(self, value: OperatorValue, found: SlotTensor, fit: Callable[[SlotTensor], Fitted]) -> Fitted | None:
        if found.damage:
            return None
        try:
            fitted = fit(found)
        except (TensorFileError, OSError) as error:
            value.content = Malformed.from_error(error)
            return None
        _set_content(value, fitted)
        return fitted


def tensor_name(operator: str, slot: str) -> str:
    return f"{operator}:{slot.replace('.', ':')}"


def _new_value(operator: str, found: SlotTensor) -> OperatorValue:
    role = Role.OUTPUT if found.slot.startswith("output") else Role.INPUT
    name, key = tensor_name(operator, found.slot), found.slot if found.tensor else None
    return OperatorValue(name, found.slot, role, found.damage, str(found.path), key=key, device=found.tensor)


def _set_content(value: OperatorValue, fitted: Fitted, judged_as: str | None = None) -> None:
    value.opener, value.layout, value.dtype = fitted.opener, fitted.layout, fitted.dtype.name
    value.content = Tensor(judged_as or fitted.dtype.name, fitted.shape)


def _is_cast_across_kinds(own: SlotTensor, before_cast: SlotTensor) -> bool:
    """Tell whether the cast is between integers and floats, which changes values by more than rounding."""
    try:
        fitted_bench = before_cast.tensor or locate_ground_truth(before_cast.path, None)
        return own.tensor is not None and own.tensor.dtype.is_exact != fitted_bench.dtype.is_exact
    except (TensorFileError, OSError):  # its row will say so
        return False
