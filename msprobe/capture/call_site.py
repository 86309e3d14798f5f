"""How a call was spelled, read from its caller's bytecode.

A framework's hook sees `a + b`, `2 + a` and `a.add(b)` all as `add`, and sees a Python function's arguments in a form
of that function's choosing. mindstudio-probe names calls and rows as they were typed, and our dumps pair with its.
"""

import bisect
import dis
import inspect
import numbers
from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

_CALLS = ("CALL", "PRECALL", "CALL_FUNCTION", "CALL_METHOD")
_KEYWORD_CALLS = ("CALL_KW", "CALL_FUNCTION_KW")
_GIVE_NUMBERS = frozenset({"size", "shape", "dim", "ndim", "numel", "item", "math", "len", "int", "float"})
_UNKNOWN = object()


class Form(Enum):
    CALL = "f(a, b)"
    OPERATOR = "a + b, or -a"
    REFLECTED = "2 + a"
    AUGMENTED = "a += b"


class Spelling(NamedTuple):
    form: Form
    positional: int | None = None  # None for `f(*args)`
    keywords: tuple[str, ...] = ()


class CallSites:
    def __init__(self, tensor_types: tuple[type, ...]) -> None:
        """Set up the reader. `tensor_types` are the types of tensors, and of callables that return tensors."""
        self._tensor_types = tensor_types
        self._known: dict[tuple[int, int], tuple[CodeType, Spelling]] = {}  # the code is kept, so no id is reused

    def spelling(self, frame: FrameType) -> Spelling:
        key = id(frame.f_code), frame.f_lasti
        if key not in self._known:
            self._known[key] = frame.f_code, self._read(frame)
        return self._known[key][1]

    def _read(self, frame: FrameType) -> Spelling:
        program = _instructions(frame.f_code)
        index = bisect.bisect_right(program, frame.f_lasti, key=lambda instruction: instruction.offset) - 1
        name, argument = program[index].opname, program[index].arg or 0
        if name in _CALLS or name in _KEYWORD_CALLS:
            before = program[index - 1 - (program[index - 1].opname == "PRECALL")]
            has_keywords = name in _KEYWORD_CALLS or before.opname == "KW_NAMES"
            keywords = frame.f_code.co_consts[before.arg or 0] if has_keywords else ()
            return Spelling(Form.CALL, argument - len(keywords), keywords)
        if name.startswith("INPLACE_") or (name == "BINARY_OP" and program[index].argrepr.endswith("=")):
            return Spelling(Form.AUGMENTED)
        if name.startswith(("UNARY_", "COMPARE_OP")):
            return Spelling(Form.OPERATOR)
        if name.startswith("BINARY_"):
            middle = _operand_start(program, index)
            left, right = program[_operand_start(program, middle) : middle], program[middle:index]
            is_reflected = self._tensor_score(left, frame) < self._tensor_score(right, frame)
            return Spelling(Form.REFLECTED if is_reflected else Form.OPERATOR)
        return Spelling(Form.CALL)

    def _tensor_score(self, operand: Sequence[dis.Instruction], frame: FrameType) -> int:
        """Return 1 if the expression mentions a tensor, -1 if it mentions only numbers, and else 0. Nothing is run."""
        variables = frame.f_locals
        mentioned: list[Any] = []
        for instruction in operand:
            name, word = instruction.opname, instruction.argval
            if name in ("LOAD_ATTR", "LOAD_METHOD") and mentioned:
                is_final = isinstance(mentioned[-1], numbers.Number) or word in _GIVE_NUMBERS
                mentioned[-1] = 0 if is_final else self._attribute(mentioned[-1], word)
            elif name.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")):
                is_global = name == "LOAD_GLOBAL" or word not in variables
                value = (frame.f_globals if is_global else variables).get(word, _UNKNOWN)
                mentioned.append(0 if word in _GIVE_NUMBERS and not isinstance(value, self._tensor_types) else value)
        if type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # a function's
            variables.clear()  # before Python 3.13 it is a copy that the frame keeps, and with it every tensor
        if any(isinstance(value, self._tensor_types) for value in mentioned):
            return 1
        return -1 if all(isinstance(value, numbers.Number) for value in mentioned) else 0

    def _attribute(self, owner: Any, word: str) -> object:
        fields = getattr(owner, "__dict__", {}) if owner is not _UNKNOWN else {}
        return fields.get(word, owner if isinstance(owner, self._tensor_types) else _UNKNOWN)


@lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    program = []
    for instruction in dis.get_instructions(code):
        if instruction.opname.count("_FAST") == 2:  # Python 3.13 joins two loads, or a store and a load, into one
            names = ("STORE_FAST" if instruction.opname.startswith("STORE") else "LOAD_FAST", "LOAD_FAST")
            program += [
                instruction._replace(opname=name, opcode=dis.opmap[name], arg=0, argval=variable)
                for name, variable in zip(names, instruction.argval, strict=True)
            ]
        elif instruction.opname != "EXTENDED_ARG":
            program.append(instruction)
    return program


def _operand_start(program: Sequence[dis.Instruction], end: int) -> int:
    """Return where the expression that ends before `end` begins, by undoing stack effects until one value is left."""
    pushed = 0
    for index in reversed(range(end)):
        instruction = program[index]
        pushed += dis.stack_effect(instruction.opcode, instruction.arg)
        if pushed >= 1:
            return index
    return 0
