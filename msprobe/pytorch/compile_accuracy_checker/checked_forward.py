"""The `forward` of a module under test: it runs compiled, and is held against an eager run on the same inputs."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
from torch import nn
from torch._dynamo.backends.registry import lookup_backend
from torch.utils._pytree import tree_flatten, tree_unflatten

from msprobe.comparison.results import Verdict
from msprobe.core.files.output import replacing, writing_into
from msprobe.dump.model import InnerCalls, Phase
from msprobe.pytorch.compile_accuracy_checker.checks import ModuleDiff, TensorDiff
from msprobe.pytorch.compile_accuracy_checker.judge_tensors import allow_for_cancellation, judge_tensors
from msprobe.pytorch.compile_accuracy_checker.side_gradients import gradients_of
from msprobe.pytorch.compile_accuracy_checker.side_runs import CountingCalls, SideRun, run_aside
from msprobe.pytorch.compile_accuracy_checker.written_state import WrittenPair, pair_written, state_of
from msprobe.pytorch.record.values import tensors_in

_GRAPH_LIMITS = ("cache_size_limit", "accumulated_cache_size_limit")
_MAX_GRAPHS = 4096  # of one function. Past its own limit of 8, Dynamo would run the later modules eagerly
_RANDOM = "not decided: it draws random numbers, which a compiler may draw otherwise; call seed_all(rm_dropout=True)"
Judge = Callable[..., list[TensorDiff]]


class Compiler:
    """A backend of `torch.compile` that passes each graph on to the user's, and counts the graphs that run."""

    def __init__(self, backend: str | Callable[..., Any], graph_folder: Path | None) -> None:
        self.runs = 0
        self._backend, self._folder = lookup_backend(backend), graph_folder
        self._numbers = count()

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Callable[..., Any]:
        if self._folder:
            with writing_into(self._folder), replacing(self._folder / f"graph_{next(self._numbers)}.py") as file:
                file.write(graph.print_readable(print_output=False).encode())
        compiled = self._backend(graph, inputs)

        def run(*args: Any) -> Any:
            self.runs += 1
            return compiled(*args)

        return run


def in_autocast(
    module: nn.Module, dtype: torch.dtype | None, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    devices = (tensor.device.type for tensor in (*tensors_in([args, kwargs]), *module.parameters()))
    # A cached cast of a weight would join the graphs of the two runs.
    with torch.autocast(next(devices, "cpu"), dtype, cache_enabled=False) if dtype else nullcontext():
        return forward(*args, **kwargs)


class CheckedForward:
    def __init__(
        self, module: nn.Module, compiler: Compiler, dtype: torch.dtype | None, diff: ModuleDiff | None
    ) -> None:
        self.diff = diff  # None for a module that is compiled, and not judged
        self._module, self._compiler = module, compiler
        self._eager = partial(in_autocast, module, dtype, module.forward)
        # PyTorch 2.1 unwraps a method that Dynamo has decorated, and loses its `self`.
        forward = partial(module.forward) if hasattr(module.forward, "_torchdynamo_orig_callable") else module.forward
        self._compiled = partial(in_autocast, module, dtype, torch.compile(forward, backend=compiler))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        diff = self.diff
        if diff is None:
            return self._run_compiled(*args, **kwargs)
        counting = CountingCalls()
        try:
            eager = run_aside(self._module, partial(counting.run, self._eager), args, kwargs)
        except Exception as error:  # an argument may refuse to be copied
            diff.note = f"not checked: the eager run on copies of its arguments raised {error!r:.200}"
            return self._run_compiled(*args, **kwargs)
        has_backward = any(tensor.requires_grad for tensor in eager.outputs) and torch.is_grad_enabled()
        # The real call's gradients are mixed with those of other calls that use the same tensors.
        compiled = (
            run_aside(self._module, self._run_compiled, args, kwargs)._replace(state={}) if has_backward else None
        )
        runs, judge = self._compiler.runs, partial(_judged, counting.inner, eager.is_random)
        result = self._run_compiled(*args, **kwargs)
        outputs = tensors_in(result)
        if self._compiler.runs == runs and counting.inner.count:
            diff.note = "not checked: torch.compile made no graph of it"
        elif len(outputs) != len(eager.outputs):
            reason = f"it gives {len(outputs)} tensors, and its eager twin {len(eager.outputs)}"
            diff.add("fwd_output", [_failure(reason)])
        else:
            written = list(pair_written(state_of(self._module, args, kwargs), eager.state))
            _judge_forward(diff, judge, outputs, eager.outputs, written)
            if compiled:
                eager = eager._replace(state={})  # its copies need not live until the backward pass
                return _with_check(result, partial(self._check_backward, diff, judge, compiled, eager), diff)
        return result

    def _run_compiled(self, /, *args: Any, **kwargs: Any) -> Any:
        limits = [name for name in _GRAPH_LIMITS if hasattr(torch._dynamo.config, name)]
        with torch._dynamo.config.patch(dict.fromkeys(limits, _MAX_GRAPHS)):
            return self._compiled(*args, **kwargs)

    def _check_backward(
        self, diff: ModuleDiff, judge: Judge, compiled: SideRun, eager: SideRun, arriving: dict[int, torch.Tensor]
    ) -> None:
        """Give the gradients of the real call's results, by their places, to both side runs."""
        parameters = eager.parameters
        if not (arriving and (eager.inputs or parameters)):
            return
        try:
            sides = [gradients_of(run, arriving) for run in (compiled, eager)]
        except Exception as error:  # reentrant checkpointing inside the module refuses `autograd.grad`
            diff.note = f"its backward was not checked: a run on copies of its arguments raised {error!r:.200}"
            return
        found, count = judge(*sides, Phase.BACKWARD), len(eager.inputs)
        diff.add("grad_input", [own._replace(index=n) for own, n in zip(found[:count], eager.inputs, strict=True)])
        of_parameters = enumerate(zip(found[count:], parameters, strict=True))
        diff.add("grad_param", [own._replace(index=n, name=name) for n, (own, name) in of_parameters])


def _with_check(result: Any, check: Callable[[dict[int, torch.Tensor]], None], diff: ModuleDiff) -> Any:
    """Return the result with copies of its tensors, whose gradients `check` is given."""
    places = {id(tensor): place for place, tensor in enumerate(tensors_in(result)) if tensor.requires_grad}
    leaves, structure = tree_flatten(result)
    roots = {id(leaf): leaf for leaf in leaves if id(leaf) in places}
    if len(roots) < len(places):
        diff.note = f"its backward was not checked: PyTorch cannot take a {type(result).__name__} apart"
    if len(roots) < len(places) or not roots:
        return result
    copies = _Arrival.apply(check, [places[key] for key in roots], *roots.values())  # type: ignore[no-untyped-call]
    by_root = dict(zip(roots, copies, strict=True))
    return tree_unflatten([by_root.get(id(leaf), leaf) for leaf in leaves], structure)


class _Arrival(torch.autograd.Function):
    """Copies a call's results, and shows all their gradients to a function before the call's backward runs."""

    @staticmethod
    def forward(ctx: Any, check: Callable[..., None], places: list[int], *results: torch.Tensor) -> Any:
        ctx.check, ctx.places = check, places
        ctx.set_materialize_grads(False)
        return tuple(result.clone() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        check, ctx.check = ctx.check, None  # it holds the graphs of both side runs
        if check:
            check({place: own for place, own in zip(ctx.places, gradients, strict=True) if own is not None})
        return None, None, *gradients


def _judge_forward(
    diff: ModuleDiff, judge: Judge, outputs: list[torch.Tensor], eager: list[torch.Tensor], written: list[WrittenPair]
) -> None:
    paired = [pair for pair in written if pair.compiled is not None and pair.eager is not None]
    sides = [*outputs, *(pair.compiled for pair in paired)], [*eager, *(pair.eager for pair in paired)]
    found = judge(*sides, Phase.FORWARD)
    diff.add("fwd_output", found[: len(outputs)])
    by_path = {
        pair.path: allow_for_cancellation(own, twin, eager)
        for pair, twin, own in zip(paired, sides[1][len(outputs) :], found[len(outputs) :], strict=True)
        if twin is not None
    }
    for index, pair in enumerate(written):
        own = by_path.get(pair.path) or _failure(f"only the {'compiled' if pair.eager is None else 'eager'} run has it")
        diff.add("fwd_written", [own._replace(index=index, name=pair.path, shape=pair.shape)])


def _failure(reason: str) -> TensorDiff:
    return TensorDiff(math.nan, math.nan, math.nan, (), Verdict.ERROR, reason)


def _judged(
    inner: InnerCalls, is_random: bool, compiled: list[torch.Tensor], eager: list[torch.Tensor], phase: Phase
) -> list[TensorDiff]:
    return [
        own._replace(verdict=Verdict.WARNING, reason=_RANDOM) if is_random and not own.allclose else own
        for own in judge_tensors(compiled, eager, phase, inner)
    ]
