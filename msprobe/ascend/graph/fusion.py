"""Reading an Ascend graph from JSON, which says which of the framework's tensors each fused operator puts out."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from msprobe.core.errors import UserError
from msprobe.core.files.reading import read_bytes

Port = tuple[str, int]  # an operator's name, and one of its outputs

_MAX_BYTES = 2 << 30
_REMEDY = "name the file that `atc --mode=1` or the quantiser wrote"
_CONVERTERS = ("Cast", "TransData")
_QUANTIZERS = ("AscendQuant", "AscendWeightQuant", "AscendRequant")
_DEQUANTIZES = re.compile("dequant|antiquant", re.IGNORECASE)
# They steer streams, or name, hold or reshape data that is checked where an operator takes it.
_WITHOUT_KERNEL = re.compile(
    r"(Ref|Aipp)?Data|(File)?Const(ant)?|Variable(V2)?|NetOutput|Reshape|Flatten(V2)?|(Uns|S)queeze(V[23])?|ExpandDims"
    r"|Identity|NoOp|Phony(Concat|Split)|Shape|ReFormat|Bitcast|PlaceHolder|End(Graph)?|Send|Recv|Stream\w+|Label\w+"
    r"|MemSet|AtomicAddrClean"
)


class Output(NamedTuple):
    origin: Port | None  # None for a tensor that the framework never had
    layout: str | None = None
    shape: tuple[int, ...] | None = None
    dtype: object = None  # such as "DT_INT8"
    is_quantized: bool = False  # between a quantiser and its dequantiser
    is_dequantized: bool = False


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    type: str
    originals: tuple[str, ...]  # empty for one that the compiler inserted
    sequence: int = 0
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Output, ...] = ()
    group: int = 0
    l1_group: str | None = None  # the operators of a group pass tensors inside the core, and never write them out
    is_one_of_several: bool = False  # the compiler split an operator of the framework

    @property
    def has_kernel(self) -> bool:
        return not _WITHOUT_KERNEL.fullmatch(self.type)

    def output(self, index: int) -> Output:
        return self.outputs[index] if index < len(self.outputs) else Output(self.default_origin(index))

    def default_origin(self, index: int) -> Port | None:
        if self.is_one_of_several:
            return None
        return self.originals[0] if len(self.originals) == 1 else self.name, index


class Graph:
    def __init__(self, name: str, nodes: list[Node]) -> None:
        self.name, self.nodes = name, nodes  # in the order in which they run
        self._by_name = {node.name: node for node in nodes}

    def find(self, name: str) -> Node | None:
        return self._by_name.get(name)

    def sources(self, node: Node, slot: str) -> Iterator[Output]:
        """Yield the output that a slot's tensor is, and then what it was before each cast and change of layout."""
        side, _, number = slot.partition(".")
        index = int(number)
        port = (node.name, index) if side == "output" else node.inputs[index] if index < len(node.inputs) else None
        seen = set()
        while port and port not in seen and (producer := self.find(port[0])):
            seen.add(port)
            yield producer.output(port[1])
            only_converts = producer.type in _CONVERTERS and len(producer.originals) <= 1
            port = producer.inputs[0] if only_converts and producer.inputs else None

    def before_quantization(self, port: Port) -> Port | None:
        """Return the same tensor in the unquantised model. This is for the quantiser's graph."""
        node = self.find(port[0])
        return node.output(port[1]).origin if node else port


def read_graph_json(path: Path) -> Graph:
    try:
        graphs = json.loads(read_bytes(path, _MAX_BYTES))["graph"]
        listed = [[_parse_node(entry) for entry in graph.get("op", ())] for graph in graphs]
        name = _require_text(graphs[0].get("name", ""))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}", _REMEDY) from None
    except KeyError as error:
        raise UserError(f"{path} is not an Ascend graph: the key {error} is missing", _REMEDY) from None
    except (TypeError, AttributeError, ValueError, IndexError, OverflowError) as error:
        raise UserError(f"{path} is not an Ascend graph: {error!s:.200}", _REMEDY) from None
    grouped = _number_groups([node for nodes in listed for node in nodes])
    in_order: list[Node] = []
    for nodes in listed:
        in_order += sorted(islice(grouped, len(nodes)), key=lambda node: node.sequence)
    return Graph(name, _mark_quantized_outputs(in_order))


def _parse_node(entry: dict[str, Any]) -> Node:
    name, attributes = _require_text(entry["name"]), _parse_attributes(entry)
    originals = attributes.get("_datadump_original_op_names", [name])
    inputs = map(_require_text, filter(None, entry.get("input", ())))
    edges = ((edge if ":" in edge else f"{edge}:0").rpartition(":") for edge in inputs)
    l1_group = attributes.get("_L1_fusion_sub_graph_no")
    return Node(
        name,
        _require_text(entry["type"]),
        tuple(filter(None, map(_require_text, originals if isinstance(originals, list) else [originals]))),
        int(entry.get("id", 0)),
        tuple((producer, int(index)) for producer, _, index in edges if int(index) >= 0),  # -1 only orders the two
        tuple(_parse_output(description, index) for index, description in enumerate(entry.get("output_desc", ()))),
        l1_group=str(l1_group) if l1_group not in (None, "") else None,
        is_one_of_several=attributes.get("_datadump_is_multiop") is True,
    )


def _parse_output(description: dict[str, Any], index: int) -> Output:
    attributes = _parse_attributes(description)
    origin, shape = attributes.get("_datadump_origin_name"), attributes.get("origin_shape")
    layout = attributes.get("_datadump_origin_format") or attributes.get("origin_format")
    sizes = None if shape is None else tuple(map(int, shape))
    return Output(
        (_require_text(origin), int(attributes.get("_datadump_origin_output_index", index))) if origin else None,
        _require_text(layout) if layout else None,
        sizes if min(sizes or (0,)) >= 0 else None,  # -1 is a size that only the run knows
        description.get("dtype"),
    )


def _parse_attributes(holder: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes without their wrapping by type: `{"s": "NCHW"}`, `{"list": {"i": [1, 3]}}`."""
    attributes = {}
    for attribute in holder.get("attr", ()):
        value = attribute.get("value", {})
        inner = value.get("list", value)
        found: Any = next((inner[kind] for kind in "sib" if kind in inner), [] if "list" in value else None)
        if found is not None:
            attributes[attribute["key"]] = found
    return attributes


def _require_text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r:.60} stands where a name belongs")
    return value


def _number_groups(nodes: list[Node]) -> Iterator[Node]:
    keys = [node.l1_group or node.originals or position for position, node in enumerate(nodes)]
    sizes = Counter(keys)
    numbers = {key: number for number, key in enumerate(sizes)}
    for node, key in zip(nodes, keys, strict=True):
        node = replace(node, group=numbers[key], is_one_of_several=node.is_one_of_several and sizes[key] > 1)
        outputs = (out._replace(origin=out.origin or node.default_origin(i)) for i, out in enumerate(node.outputs))
        yield replace(node, outputs=tuple(outputs))


def _mark_quantized_outputs(nodes: list[Node]) -> list[Node]:
    quantized: set[Port] = set()
    result = []
    for node in nodes:
        names = " ".join((node.type, node.name, *node.originals))
        is_inside, is_named_so = not quantized.isdisjoint(node.inputs), "quant" in names.lower()
        outputs = []
        for index in range(max(len(node.outputs), 1)):
            output = node.output(index)
            begins = node.type in _QUANTIZERS or (is_named_so and output.dtype in ("DT_INT8", "DT_INT4"))
            # A quantiser's own model keeps its integers in float32.
            is_float = output.dtype in ("DT_FLOAT16", "DT_BF16") or (is_named_so and output.dtype == "DT_FLOAT")
            dequantizes = bool(_DEQUANTIZES.search(names)) or (is_inside and is_float)
            if is_quantized := begins or (is_inside and not dequantizes):
                quantized.add((node.name, index))
            outputs.append(output._replace(is_quantized=is_quantized, is_dequantized=dequantizes and not is_quantized))
        result.append(replace(node, outputs=tuple(outputs)))
    return result
