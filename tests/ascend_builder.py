"""Writing Ascend dumps for tests, with none of the product's code: protobuf by hand, layouts by their formulas."""

import json
import math
import struct
from dataclasses import dataclass
from itertools import product

import numpy as np

DTYPE_CODES = {"float32": 1, "float16": 2, "int8": 3, "uint8": 4, "int16": 5, "uint16": 6, "int32": 7, "int64": 8}
DTYPE_CODES |= {"uint32": 9, "uint64": 10, "bool": 11, "float64": 12, "complex64": 16, "complex128": 17}
DTYPE_CODES |= {"bfloat16": 27, "float8_e5m2": 34, "float8_e4m3fn": 35}
LAYOUT_CODES = {"NCHW": 0, "NHWC": 1, "ND": 2, "NC1HWC0": 3, "FRACTAL_Z": 4, "HWCN": 16, "NDHWC": 27}
LAYOUT_CODES |= {"FRACTAL_NZ": 29, "NCDHW": 30, "DHWCN": 31, "NDC1HWC0": 32, "FRACTAL_Z_3D": 33, "FRACTAL_ZN_LSTM": 38}
LAYOUT_CODES |= {f"FRACTAL_NZ_C0_{c0}": code for code, c0 in enumerate((16, 32, 2, 4, 8), 50)}
TIME = 1_700_000_000_000_000


def up(a, b):
    return (a + b - 1) // b


def placement(layout, shape, c0, groups=1):
    """The device's shape, and a function from a logical index to the device's. `shape` has its channels first."""
    if layout.startswith("FRACTAL_NZ"):
        *batch, m, k = shape
        return (*batch, up(k, c0), up(m, 16), 16, c0), lambda *i: (*i[:-2], i[-1] // c0, *divmod(i[-2], 16), i[-1] % c0)
    n, c, *depth, h, w = shape
    c1 = up(c, c0)
    if layout == "NC1HWC0":
        return (n, c1, h, w, c0), lambda i, j, y, x: (i, j // c0, y, x, j % c0)
    if layout == "NDC1HWC0":
        return (n, *depth, c1, h, w, c0), lambda i, j, z, y, x: (i, z, j // c0, y, x, j % c0)
    if layout == "FRACTAL_Z_3D":
        device = (depth[0] * c1 * h * w, up(n, 16), 16, c0)
        return device, lambda i, j, z, y, x: (((z * c1 + j // c0) * h + y) * w + x, i // 16, i % 16, j % c0)
    ng = n // groups
    e = min(groups, math.lcm(math.lcm(c, c0) // c, math.lcm(ng, 16) // ng))
    c1 = up(e * c, c0)

    def place(i, j, y, x):
        g = i // ng
        channel, row = g % e * c + j, g % e * ng + i % ng
        return ((g // e * c1 + channel // c0) * h + y) * w + x, row // 16, row % 16, channel % c0

    return (up(groups, e) * c1 * h * w, up(e * ng, 16), 16, c0), place


def packed(logical, layout, c0=16, groups=1, padding=77):
    shape, place = placement(layout, logical.shape, c0, groups)
    device = np.full(shape, padding, logical.dtype)
    for index in product(*map(range, logical.shape)):
        device[place(*index)] = logical[index]
    return device


@dataclass
class Stored:
    array: np.ndarray  # as the device holds it
    layout: str = "ND"
    logical_shape: tuple | None = None
    logical_layout: str | None = None
    groups: int = 0
    dtype: int | None = None
    shape: tuple | None = None  # in the header, if not the array's
    origin: str = ""

    def __post_init__(self):
        self.shape = self.array.shape if self.shape is None else self.shape
        self.dtype = DTYPE_CODES[self.array.dtype.name] if self.dtype is None else self.dtype


def on_device(logical, layout, order=None, **options):
    """`order` is the framework's layout, where `logical` has its channels first."""
    own = "NCDHW" if logical.ndim == 5 else "NCHW"
    shape = tuple(logical.shape[own.index(letter)] for letter in order) if order else logical.shape
    return Stored(packed(logical, layout, **options), layout, shape, order, options.get("groups", 0))


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    value = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(value)) + value


def _record(tensor, is_output, inline):
    sizes = lambda shape: b"".join(field(1, size) for size in shape)  # noqa: E731
    record = field(1, tensor.dtype) + field(2, LAYOUT_CODES[tensor.layout]) + field(3, sizes(tensor.shape))
    if is_output and (tensor.logical_layout or tensor.origin):
        record += field(4, field(1, tensor.origin) + field(4, LAYOUT_CODES[tensor.logical_layout or "ND"]))
    record += field(4 + is_output, tensor.array.tobytes()) if inline else field(5 + is_output, tensor.array.nbytes)
    if tensor.logical_shape is not None:
        record += field(6 + is_output, sizes(tensor.logical_shape))
    return record + field(7 + is_output, tensor.groups) + field(8 + is_output, 4096) + field(99, "a later field")


def _nano_record(tensor, is_output):
    nested = tagged(0, struct.pack(f"<{len(tensor.shape)}Q", *tensor.shape))
    nested += tagged(1, struct.pack(f"<{len(tensor.logical_shape)}Q", *tensor.logical_shape))
    dtype = {"float32": 0, "float16": 1, "int32": 3}[tensor.array.dtype.name]
    head = struct.pack("<3i", dtype, LAYOUT_CODES[tensor.layout], 0) + struct.pack("<3i", 0, dtype, 0) * is_output
    return head + struct.pack("<3QI", 0, 0, tensor.array.nbytes, len(nested)) + nested


def tagged(tag, value):
    return struct.pack("<II", tag, len(value)) + value


def write_dump(path, outputs, inputs=(), form="binary", name="", attribute=None, buffer=b""):
    inputs, outputs = ([x if isinstance(x, Stored) else Stored(x) for x in side] for side in (inputs, outputs))
    if form == "nano":
        header = struct.pack("<II", 0x5A5A5A5A, 1)
        for tag, side in ((4, inputs), (5, outputs)):
            header += tagged(tag, struct.pack("<I", len(side)) + b"".join(_nano_record(x, tag == 5) for x in side))
    else:
        header = field(1, "2.0") + b"".join(field(3, _record(x, True, form == "protobuf")) for x in outputs)
        header += b"".join(field(4, _record(x, False, form == "protobuf")) for x in inputs)
        header += field(5, field(3, len(buffer))) * bool(buffer) + field(6, name)
        header += field(7, field(2, json.dumps(attribute))) * bool(attribute)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(header if form == "protobuf" else struct.pack("<Q", len(header)) + header)
        for tensor in () if form == "protobuf" else (*inputs, *outputs):
            file.write(tensor.array.tobytes())
        file.write(buffer)
    return path


def dump_name(kind, operator, turn=1):
    return f"{kind}.{operator}.{turn}.3.{TIME + turn}"


def node(name, kind, inputs=(), originals=None, outputs=({},), **attributes):
    """An operator of a graph's JSON. Each output is a dictionary of its attributes, and its `dtype`."""

    def listed(pairs):
        letter = lambda value: {str: "s", bool: "b", int: "i"}[type(value)]  # noqa: E731
        wrap = lambda v: {"list": {letter(v[0]): v} if v else {}} if isinstance(v, list) else {letter(v): v}  # noqa: E731
        return [{"key": key, "value": wrap(value)} for key, value in pairs.items() if key != "dtype"]

    attributes |= {} if originals is None else {"_datadump_original_op_names": originals}
    descriptions = [{"dtype": output.get("dtype", "DT_FLOAT16"), "attr": listed(output)} for output in outputs]
    return {"name": name, "type": kind, "input": list(inputs), "attr": listed(attributes), "output_desc": descriptions}


def write_graph(path, nodes, name="model"):
    numbered = [{**entry, "id": number} for number, entry in enumerate(nodes, 1)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"graph": [{"name": name, "op": numbered}]}))
    return path
