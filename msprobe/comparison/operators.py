"""Operators by how they pass error on, whichever framework spells them."""

import re
from enum import Enum, auto
from functools import cache

from msprobe.comparison.synonyms import COMMON_NAMES
from msprobe.dump.model import Call, Constant, Role, Tensor


class Family(Enum):
    MOVE = auto()  # copies elements and computes nothing
    ADD = auto()
    MULTIPLY = auto()
    SUM = auto()
    MEAN = auto()
    CONTRACTION = auto()  # sums of products: matmul, convolution
    QUOTIENT = auto()  # steep near zero
    UPDATE = auto()  # adds a quotient, as Adam does to a weight
    POWER = auto()
    LOGARITHM = auto()
    EXPONENTIAL = auto()  # turns absolute error into relative error
    SMOOTH = auto()  # never much steeper than 1
    KINK = auto()  # continuous, with a jump in its gradient
    NORMALIZATION = auto()
    ATTENTION = auto()
    LOOKUP = auto()  # a copy forward, and sums in any order backward
    SELECTION = auto()  # ranks its input, and gives indices
    STEP = auto()  # compares or rounds
    RANDOM = auto()
    UNINITIALIZED = auto()
    COLLECTIVE = auto()
    OPAQUE = auto()  # a module or an operator whose inside is unknown

    __hash__ = object.__hash__  # Enum's own is written in Python, and these are keys in the inner loop


# Against the bare name in lower case without underscores: `__radd__`, `layer_norm` and `LlamaRMSNorm` all fit.
_PATTERNS = {
    Family.UNINITIALIZED: r"(new)?empty(like|strided|withformat)?",
    Family.RANDOM: r".*dropout(\dd)?|rand(n|int|perm)?(like)?|bernoulli|multinomial|normal|uniform|random|poisson"
    r"|exponential|rrelu|gumbelsoftmax|.*droppath",
    Family.MOVE: r"view(as)?|reshape(as)?|(un)?flatten|(un)?squeeze|expand(as|dims)?|permute|transpose|t|swapaxes"
    r"|movedim|contiguous|clone|detach|copy|to|tocopy|cast|type(as)?|float|half|bfloat16|double|long|int|bool|cpu|cuda"
    r"|npu|numpy|cat|concat(enate)?|[hv]?stack|split(withsizes)?|chunk|unbind|narrow|select|slice|[gs]etitem|repeat"
    r"|repeatinterleave|tile|broadcastto|pad|roll|flip|tri[lu]|where|maskedfill|neg|identity|fill|zero"
    r"|(new)?(zeros|ones|full)(like)?|pixel(un)?shuffle|transdata",
    Family.ADD: r"[ri]?(add|sub|subtract)|biasadd|addn|diff",
    Family.MULTIPLY: r"[ri]?mul|multiply|outer",
    Family.SUM: r"(nan|cum|reduce)?sum|trace",
    Family.MEAN: r"(nan|reduce)?mean|(adaptive)?avgpool(\dd)?",
    Family.CONTRACTION: r".*linear|dense|(r|batch)?matmul(ext)?|(add|badd)?b?mm|(add)?mv|dot|inner|tensordot|einsum"
    r"|.*conv(transpose)?\dd(transpose)?|convolution",
    Family.QUOTIENT: r"[ri]?(true|real)?div(ide)?|reciprocal|r?sqrt",
    Family.UPDATE: r"addcdiv",
    Family.POWER: r"[ri]?pow|square",
    Family.LOGARITHM: r"log(2|10|1p)?",
    Family.EXPONENTIAL: r"exp(2|m1)?|softm(ax|in)",
    Family.SMOOTH: r"(fast|quick|new)?(gelu|silu|swish|mish|[sc]?elu)(tanh)?(activation)?|tanh|(log)?sigmoid|softplus"
    r"|erf|sin|cos|logsoftmax|logsumexp|(binary)?crossentropy(loss|withlogits)?|(nll|mse|huber|smoothl1)loss",
    Family.KINK: r"(leaky|p)?relu6?|abs|cl(amp|ip)(min|max)?|hard(tanh|swish|sigmoid)|threshold|(adaptive)?maxpool.*"
    r"|m(ax|in)imum|am(ax|in)|l1loss",
    Family.NORMALIZATION: r".*(layer|rms|batch|group|instance)norm(\dd)?|normalize|var|std",
    Family.ATTENTION: r"scaleddotproductattention|npu.*attention.*|flashattention.*",
    Family.LOOKUP: r".*embedding|gather|index(select|add|put)?|scatter(add)?|takealongdim",
    Family.SELECTION: r"(arg)?(max|min|sort)|topk|kthvalue|median",
    Family.STEP: r"[gl][te]|eq|ne|greater(equal)?|less(equal)?|(not)?equal|isclose|round|floor|ceil|trunc|sign"
    r"|floordiv(ide)?|bucketize|searchsorted|nonzero|histc",
}
_FAMILIES = [(re.compile(pattern), family) for family, pattern in _PATTERNS.items()]
_IGNORES_FIRST_INPUT = re.compile(
    r"copy|fill|zero|normal|uniform|random|new(zeros|ones|full|empty.*|tensor)|.*like"
    r"|i?recv|allgather.*|reducescatter.*|alltoall.*"
)
_SCALE_THEIR_ADDEND = frozenset({"addmm", "addbmm", "baddbmm", "addmv", "addr"})
# MindSpore has several kernels for one operator: `ReduceMean` and `MeanExt`, `InplaceAddExt`, `TransposeExtView`.
_KERNEL_AFFIXES = re.compile(r"^(Inplace|Reduce(?!Scatter))(?=[A-Z])|(?<=.)(Ext|V\d|View|Scalar|Tensor){1,4}$")
_ASCEND_AFFIXES = re.compile(r"^Reduce(?!Scatter)(?=[A-Z])|(?<=[a-z])(V\dD?|D)$")  # `ReduceSumD`, `MatMulV2`
_TAKES_WEIGHTS = re.compile(r"linear|dense|addmm|conv.*|embedding|.*norm|prelu|lstm.*|gru.*|rnn.*")


@cache
def bare_name(operator: str) -> str:
    """`Tensor.__radd__` gives `radd`; `Module.h.0.ln_1.LayerNorm` and `Functional.layer_norm` give `layernorm`."""
    fields = operator.split(".")
    name = fields[1] if fields[0] == "Aten" and len(fields) > 1 else fields[-1]  # an overload may follow
    if fields[0] == "Primitive":
        name = _KERNEL_AFFIXES.sub("", name)
    elif fields[0] == "Ascend":
        name = _ASCEND_AFFIXES.sub("", name)
    return name.replace("_", "").lower()


@cache
def common_name(operator: str) -> str:
    """One name for an operator, whichever namespace, framework or generation spells it."""
    name = bare_name(operator)
    return COMMON_NAMES.get(name, name)


@cache
def family_of(operator: str) -> Family:
    if operator.startswith(("Distributed.", "MintDistributed.")):
        return Family.COLLECTIVE
    names = bare_name(operator)[-64:], common_name(operator)[-64:]
    return next((family for name in names for pattern, family in _FAMILIES if pattern.fullmatch(name)), Family.OPAQUE)


def ignores_first_input(call: Call) -> bool:
    """Whether the first argument is a buffer to overwrite, or only lends its shape."""
    name = bare_name(call.operator)
    if name == "setitem":
        return not any(value.role is Role.OUTPUT and type(value.content) is Tensor for value in call.values)
    if name in _SCALE_THEIR_ADDEND:
        betas = (value.content for value in call.values if value.slot == "input.beta")
        return any(type(beta) is Constant and beta.value == 0 for beta in betas)
    return _always_ignores_first_input(call.operator)


@cache
def _always_ignores_first_input(operator: str) -> bool:
    is_scatter = family_of(operator) is Family.COLLECTIVE and bare_name(operator) == "scatter"
    return is_scatter or bool(_IGNORES_FIRST_INPUT.fullmatch(bare_name(operator)))


@cache
def mixes_ranks(operator: str) -> bool:
    """A collective that all ranks of a group call together, unlike a send and its receive."""
    return family_of(operator) is Family.COLLECTIVE and not re.search("send|recv", bare_name(operator))


@cache
def weight_slots(operator: str) -> frozenset[str]:
    """Where an API call takes its weights. Dumps without module records have no other way to tell."""
    name = bare_name(operator)
    if operator.startswith(("Module.", "Cell.")) or not _TAKES_WEIGHTS.fullmatch(name):
        return frozenset()
    positions = (0, 2) if name == "addmm" else (3, 4) if name.endswith(("batchnorm", "instancenorm")) else (1, 2, 3)
    return frozenset(f"input.{key}" for key in (*positions, "weight", "bias"))
