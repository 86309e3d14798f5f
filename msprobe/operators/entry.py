"""The entry that describes one operator. Importing this does not import NumPy."""

from dataclasses import dataclass
from enum import Enum, auto


class Family(Enum):
    """How an operator passes error on. It sets the limit where no reference can be computed."""

    MOVE = auto()  # copies or casts elements, and computes nothing
    ADD = auto()
    MULTIPLY = auto()
    SUM = auto()
    MEAN = auto()
    CONTRACTION = auto()  # sums of products: matmul, convolution
    STEEP = auto()  # without a bound on its slope: quotients, roots, logarithms
    POWER = auto()
    EXPONENTIAL = auto()  # turns absolute error into relative error: exp, softmax
    PERIODIC = auto()  # keeps the absolute error of an angle, however large the angle is
    SMOOTH = auto()  # never much steeper than 1
    KINK = auto()  # continuous, with a jump in its gradient: relu, clamp, max pooling
    LOSS = auto()
    NORMALIZATION = auto()
    ATTENTION = auto()
    LOOKUP = auto()  # a copy forward, and sums in any order backward
    SELECTION = auto()  # ranks its input, and may give indices
    STEP = auto()  # compares, rounds or quantises each element
    COUNT = auto()  # counts or finds the elements that pass a test: count_nonzero, any, nonzero, histc
    RANDOM = auto()
    UNINITIALIZED = auto()
    COLLECTIVE = auto()
    OPAQUE = auto()  # a module, or an operator that does several of these things or is not known

    __hash__ = object.__hash__  # Enum's own is written in Python, and these are keys in the inner loop


@dataclass(frozen=True, slots=True)
class Operator:
    name: str  # the one name for all its spellings; empty for a module or an operator that is not known
    family: Family
    arguments: tuple[str, ...] = ()  # their names, in their order
    reference: str | None = None  # its `Reference`, as `module:name` within `operators.references`
    is_elementwise: bool = False  # each result depends on the same element of each input, after broadcasting
    writes: tuple[str, ...] = ()  # arguments that it changes although neither its name nor its schema says so
    ignores: tuple[str, ...] = ()  # arguments whose values it does not read, such as a buffer to fill
    weights: tuple[str, ...] = ()  # arguments that are a model's weights, for dumps that do not say so
    masks: tuple[str, ...] = ()  # arguments that say what to attend to, in a form that differs between kernels
    meaningless: tuple[int, ...] = ()  # results that may hold anything
    skips_last_rows: bool = False  # it may write only the first rows of its result
    equals: str | None = None  # the operator that another device calls in its place
    is_view: bool = False  # it shows its input in another shape, and copies only where the strides force it to
    # Each infinity among its inputs gives one in the result, at the same place after broadcasting, and no others.
    keeps_infinities: bool = False
