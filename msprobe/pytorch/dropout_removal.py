"""`seed_all(rm_dropout=True)`: turning dropout off in every function and operator that takes a rate."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch

from msprobe.capture.replacements import Replacements
from msprobe.pytorch.optional_modules import import_if_installed

DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
# The names that fused operators give their rate, each with the value that drops nothing.
_RATES = {"keep_prob": 1.0, "dropout": 0.0, "dropout_p": 0.0, "dropout_prob": 0.0, "dropout_rate": 0.0}
_RATES_OF_DROPOUTS = {"p": 0.0, "prob": 0.0}  # in other operators, `p` is a norm or a share of the tokens
_FUSED_NAMESPACES = ("npu", "mindspeed")
# Their functions call compiled extensions, which have no schema.
_MINDSPEED_MODULES = ("mindspeed.ops.fusion_attention_v2", "mindspeed.ops.dropout_add_layer_norm")


class _Rate(NamedTuple):
    keyword: str
    position: int | None  # None where it can only be a keyword
    off: float
    is_on_by_default: bool


class DropoutRemoval:
    def __init__(self) -> None:
        self._replaced = Replacements()
        self._is_on = False

    def turn_on(self) -> None:
        self.turn_off()
        self._is_on, functional = True, torch.nn.functional
        for name in DROPOUTS:
            self._replaced.wrap(functional, name, functools.partial(self._wrapper, [_Rate("p", 1, 0.0, True)]))
        of_attention = functools.partial(self._wrapper, [_Rate("dropout_p", 4, 0.0, False)])
        self._replaced.wrap(functional, "scaled_dot_product_attention", of_attention)
        for layer in (torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU):
            self._replaced.wrap(layer, "forward", _recurrent_without_dropout)
        self._change_mindspeed_functions()  # first, because importing them may register operators
        self._change_fused_operators()

    def turn_off(self) -> None:
        self._is_on = False  # for the wrappers that modules have imported by name in the meantime
        self._replaced.restore_all()

    def _change_fused_operators(self) -> None:
        """Wrap the function inside each operator. The operator stays the object that `torch_npu.NAME` is."""
        qualified = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
        for namespace, name in {(space, rest.partition(".")[0]) for space, _, rest in qualified}:
            if namespace not in _FUSED_NAMESPACES:
                continue
            packet = getattr(getattr(torch.ops, namespace), name)
            overloads = [getattr(packet, overload) for overload in packet.overloads()]
            rates = [_rates_in_schema(name, overload._schema) for overload in overloads]
            for operator, own in [*zip(overloads, rates, strict=True), (packet, _rates_of_any_overload(rates))]:
                if own:
                    self._replaced.wrap(operator, "_op", functools.partial(_SameHash, self._wrapper(own, operator._op)))

    def _change_mindspeed_functions(self) -> None:
        """Wrap the functions in their own modules, and in each module that has imported one by name."""
        wrappers = {}
        for module in filter(None, map(import_if_installed, _MINDSPEED_MODULES)):
            for function in filter(inspect.isfunction, vars(module).values()):
                if function.__module__ == module.__name__ and (rates := _rates_in_signature(function)):
                    wrappers[id(function)] = self._wrapper(rates, function)
        for module in list(sys.modules.values()) if wrappers else ():
            for name, value in list(vars(module).items()) if type(module) is ModuleType else ():
                if id(value) in wrappers:
                    self._replaced.wrap(module, name, lambda function: wrappers[id(function)])

    def _wrapper(self, rates: Sequence[_Rate], function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def keep_all(*args: Any, **kwargs: Any) -> Any:
            for keyword, position, off, is_on_by_default in rates if self._is_on else ():
                if position is not None and position < len(args):
                    args = (*args[:position], off, *args[position + 1 :])
                elif is_on_by_default or keyword in kwargs:
                    kwargs[keyword] = off
            return function(*args, **kwargs)

        return keep_all


class _SameHash:
    """A wrapper with the hash of what it wraps. An operator has its function's, and is a key in PyTorch's tables."""

    def __init__(self, wrapper: Callable[..., Any], function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._wrapper, self._hash = wrapper, hash(function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __hash__(self) -> int:
        return self._hash


def _rate(function: str, keyword: str, position: int | None, default: object) -> _Rate | None:
    off = (_RATES | _RATES_OF_DROPOUTS if "dropout" in function else _RATES).get(keyword)
    return None if off is None else _Rate(keyword, position, off, type(default) in (int, float) and default != off)


def _rates_in_schema(name: str, schema: Any) -> list[_Rate]:
    rates = (
        _rate(name, argument.name, None if argument.kwarg_only else position, argument.default_value)
        for position, argument in enumerate(schema.arguments)
        if str(argument.real_type) in ("float", "Optional[float]", "number", "Optional[number]")
    )
    return list(filter(None, rates))


def _rates_of_any_overload(rates: list[list[_Rate]]) -> list[_Rate]:
    """Return the rates for a call that names no overload. Only a keyword is certain where the overloads disagree."""
    return [
        rate if all(rate in own for own in rates) else rate._replace(position=None, is_on_by_default=False)
        for rate in dict.fromkeys(rate for own in rates for rate in own)
    ]


def _rates_in_signature(function: Callable[..., Any]) -> list[_Rate]:
    rates = (
        _rate(
            function.__name__, name, None if parameter.kind is parameter.KEYWORD_ONLY else position, parameter.default
        )
        for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items())
    )
    return list(filter(None, rates))


def _recurrent_without_dropout(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def keep_all(layer: torch.nn.RNNBase, *args: Any, **kwargs: Any) -> Any:
        rate, layer.dropout = layer.dropout, 0.0
        try:
            return forward(layer, *args, **kwargs)
        finally:
            layer.dropout = rate

    return keep_all
