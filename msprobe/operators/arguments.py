"""What the operator table says of one recorded call and its arguments."""

from dataclasses import replace
from functools import cache

from msprobe.dump.model import Call, Constant, Role, Tensor, Value
from msprobe.operators.entry import Family, Operator
from msprobe.operators.table import find_operator

# Keywords that some spellings use in place of an entry's name. One counts only where the entry has no such argument.
_OTHER_KEYWORDS = {
    **dict.fromkeys(("self", "x", "A"), "input"),
    **dict.fromkeys(("mat2", "vec", "vec2", "tensor"), "other"),
    **dict.fromkeys(("keepdims", "keep_dims"), "keepdim"),
    "axis": "dim",
    "ord": "p",
    "repeats": "dims",
    "train": "training",
    "pre_tokens": "pre_tockens",
    "next_tokens": "next_tockens",
}
_SCALE_THEIR_INPUT = frozenset({"addmm", "addbmm", "baddbmm", "addmv", "addr"})
_EVALUATE_BY_DEFAULT = frozenset({"alpha_dropout", "feature_alpha_dropout", "rrelu"})

# How a class name ends, the function that it suggests, and another reference where the function's own would not fit.
# The first match counts. Case matters: `Conv1D` is the linear layer of GPT-2, whose weight is transposed.
_MODULE_CLASSES = (
    (("Conv1D",), "linear", "products:transposed_linear"),
    (("Linear", "Dense"), "linear", None),
    (("Embedding",), "embedding", None),
    (("RMSNorm", "RmsNorm", "T5LayerNorm"), "rms_norm", "norms:rms_norm_module"),
    (("LayerNorm",), "layer_norm", None),
    (("NewGELUActivation", "FastGELUActivation", "GELUTanh"), "gelu", "activations:tanh_gelu"),
    (("QuickGELUActivation", "QuickGELU"), "gelu", "activations:quick_gelu"),
    (("GELU", "GELUActivation"), "gelu", None),
    (("SiLU", "SiLUActivation"), "silu", None),
    (("LeakyReLU",), "leaky_relu", None),
    (("ReLU",), "relu", None),
    (("ReLU6",), "relu6", None),
    (("Hardswish",), "hardswish", None),
    (("Mish",), "mish", None),
    (("Tanh",), "tanh", None),
    (("LogSigmoid",), "logsigmoid", None),
    (("Sigmoid",), "sigmoid", None),
    (("Identity", "Dropout"), "clone", None),
)


def argument_of(call: Call, value: Value) -> str | None:
    """Name the argument that an input row of a forward call belongs to, or the parameter that a module's row shows.

    The entry's name comes before the recorder's, since references and the entry's other fields go by it.
    """
    if not call.is_forward or value.is_output:
        return None
    if value.role is Role.PARAMETER:
        return value.slot.partition(".")[2]
    return argument_at(call.operator, value.slot, call.argument_names)


def is_ignored(call: Call, value: Value) -> bool:
    """Say whether the call never reads the values of this input: a buffer to fill, or one that gives a shape."""
    name = argument_of(call, value)
    if name is None:
        return False
    entry = find_operator(call.operator)
    if name == "out" and not call.is_module:
        return name in entry.ignores or name not in entry.writes
    if name == "input" and entry.name in _SCALE_THEIR_INPUT:
        return _constants(call).get("beta") == 0
    if name == "input" and entry.name == "setitem":  # what it keeps matters only where the result was recorded
        return not any(row.is_output and type(row.content) is Tensor for row in call.values)
    return name in entry.ignores


def is_weight(call: Call, value: Value) -> bool:
    """Say whether the row is a module's parameter, or stands where the operator takes a model's weights."""
    return value.role is Role.PARAMETER or argument_of(call, value) in find_operator(call.operator).weights


def is_mask(call: Call, value: Value) -> bool:
    """Say whether the row tells an attention kernel what to attend to."""
    return argument_of(call, value) in find_operator(call.operator).masks


def draws_random_numbers(call: Call) -> bool:
    """Say whether a forward call is random. Dropout, also in attention, is so only in training at a rate above 0."""
    entry = find_operator(call.operator)
    if entry.family not in (Family.RANDOM, Family.ATTENTION) and "dropout_p" not in entry.arguments:
        return False
    given = _constants(call)
    if not given.get("training", entry.name not in _EVALUATE_BY_DEFAULT):
        return False
    if entry.family is Family.RANDOM:
        return "p" not in entry.arguments or given.get("p") != 0
    return bool(given.get("dropout_p")) or given.get("keep_prob", 1) != 1


def guess_module_operator(call: Call) -> Operator | None:
    """Return the operator that a module's class name suggests. Trust it only if it reproduces the bench's output.

    Its reference takes the module's first argument as `input`, and the parameters by their names. A dump lacks the
    module's settings, so the reference has the usual ones.
    """
    return _suggested_operator(call.operator.rpartition(".")[2]) if call.is_module else None


@cache
def _suggested_operator(class_name: str) -> Operator | None:
    for endings, function, reference in _MODULE_CLASSES:
        if class_name.endswith(endings):
            entry = find_operator(f"Functional.{function}")
            return replace(entry, reference=reference or entry.reference)
    return None


@cache
def argument_at(operator: str, slot: str, recorded_names: tuple[str, ...]) -> str | None:
    """Name the argument in a slot such as `input.2` or `input.dim`."""
    key, names = slot.partition(".")[2].partition(".")[0], find_operator(operator).arguments
    if key.isdecimal():
        position = int(key[:9])
        if position < len(names):
            return names[position]
        return recorded_names[position] if position < len(recorded_names) else None
    if key not in names and _OTHER_KEYWORDS.get(key) in names:
        return _OTHER_KEYWORDS[key]
    return key or None


def _constants(call: Call) -> dict[str | None, object]:
    return {argument_of(call, value): value.content.value for value in call.values if type(value.content) is Constant}
