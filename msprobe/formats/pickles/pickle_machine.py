"""Reading a pickle as data. Nothing that it names is imported or called, and no nested container is hashed."""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_KEY_TYPES = (str, int, float, bool, type(None))
_MAX_NAME_LENGTH = 200
_MAX_ARGUMENTS = 16


class Name(NamedTuple):
    """A class or function that the pickle names. It also stands for the result of calling one that is not known."""

    text: str


@dataclass(slots=True, eq=False)
class Instance:
    """What a `CallHandler` returns for an object whose attributes it wants, which then become its `state`."""

    text: str  # the name of its class
    state: Any = None


CallHandler = Callable[[Name, tuple[Any, ...]], Any]


def read_pickle(file: BinaryIO, call: CallHandler, load_persistent: Callable[[Any], Any]) -> Any:
    """Read the next pickle in `file`. Sets become lists, only an `Instance` has a state, and damage raises anything."""
    stack: list[Any] = []
    outer_stacks: list[list[Any]] = []  # one for each open mark
    memo: dict[int, Any] = {}
    for opcode, argument, _ in pickletools.genops(file):
        code = opcode.name
        marked: list[Any] = []
        if pickletools.markobject in opcode.stack_before:
            marked, stack = stack, outer_stacks.pop()
        match code:
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument or 0])
            case "MARK":
                outer_stacks.append(stack)
                stack = []
            case "NONE" | "NEWTRUE" | "NEWFALSE":
                stack.append(_CONSTANTS[code])
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple([stack.pop() for _ in range(_TUPLE_SIZES[code])][::-1]))
            case "TUPLE":
                stack.append(tuple(marked))
            case "EMPTY_LIST" | "EMPTY_SET" | "LIST" | "FROZENSET":
                stack.append(marked)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = [stack.pop()] if code == "APPEND" else marked
                if type(stack[-1]) not in (Name, Instance):
                    stack[-1].extend(items)
            case "EMPTY_DICT" | "DICT":
                stack.append(_with_items({}, marked))
            case "SETITEM" | "SETITEMS":
                items = [stack.pop(), stack.pop()][::-1] if code == "SETITEM" else marked
                stack[-1] = _with_items(stack[-1], items)
            case "GLOBAL":
                stack.append(_name(*str(argument).split(" ", 1)))
            case "STACK_GLOBAL":
                stack[-2:] = [_name(*stack[-2:])]
            case "REDUCE" | "NEWOBJ":
                stack[-2:] = [_apply_call(call, *stack[-2:])]
            case "NEWOBJ_EX":
                stack[-3:] = [_apply_call(call, *stack[-3:-1])]
            case "INST":
                stack.append(_apply_call(call, _name(*str(argument).split(" ", 1)), tuple(marked)))
            case "BINPERSID":
                stack[-1] = load_persistent(stack[-1])
            case "DUP":
                stack.append(stack[-1])
            case "BUILD" if type(stack[-2]) is Instance:
                state = stack.pop()
                stack[-1].state = state
            case "BUILD" | "POP":
                stack.pop()
            case "PROTO" | "FRAME" | "POP_MARK" | "STOP":
                pass
            case _ if argument is not None and not code.startswith(("EXT", "PERSID")):
                stack.append(argument)  # a number, a string or bytes
            case _:
                raise ValueError(f"the opcode {code} is not supported")
    return stack.pop()


def _name(module: str, name: str) -> Name:
    return Name((module[:_MAX_NAME_LENGTH] + "." + name[:_MAX_NAME_LENGTH])[:_MAX_NAME_LENGTH])


def _apply_call(call: CallHandler, function: Any, arguments: Any) -> Any:
    if type(function) is not Name or type(arguments) is not tuple:
        raise ValueError("bad call")
    return call(function, arguments) if len(arguments) <= _MAX_ARGUMENTS else function


def _with_items(container: Any, items: list[Any]) -> Any:
    if type(container) in (Name, Instance):
        return container
    if type(container) is not dict:
        raise ValueError("items for what is no dictionary")
    for key, value in zip(items[::2], items[1::2], strict=True):
        # Hashing a nested tuple can take for ever, or overflow the C stack.
        is_plain = type(key) in _KEY_TYPES or (
            type(key) is tuple and len(key) <= _MAX_ARGUMENTS and all(type(part) in _KEY_TYPES for part in key)
        )
        if not is_plain and type(key) not in (Name, Instance):
            raise ValueError("a key is neither text nor a number")
        container[key] = value
    return container
