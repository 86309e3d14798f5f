"""All wrappers of one step. MindSpore has no hook for its functions, so they are replaced from start() to stop()."""

import functools
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import mindspore
from mindspore.nn import Cell

from msprobe.capture.replacements import Replacements
from msprobe.capture.selection import CallId
from msprobe.capture.session import Session
from msprobe.capture.step import PendingRecord, Step
from msprobe.dump.model import Phase
from msprobe.mindspore.record import api_names
from msprobe.mindspore.record.gradients import Gradients, Inputs
from msprobe.mindspore.record.values import tensors_in
from msprobe.operators.risk import VIEWS, Risk

Function = Callable[..., Any]
_COMPILER: Any = sys.modules[mindspore.jit.__module__]


class _Position(threading.local):
    cell: CallId | None = None
    hidden = 0  # above 0 inside a call that is recorded as a whole, and in the recorder's own work


class Recorder:
    def __init__(self, session: Session, step: Step) -> None:
        self._session, self._step, self._risk = session, step, Risk[step.config.risk_level]
        self._gradients = Gradients(step, self._run)
        self._has_apis = step.config.level in ("L1", "mix")
        self._position, self._replaced = _Position(), Replacements()
        self._names: dict[int, str] = {}  # of cells and primitives, which the roots keep alive
        self._roots: list[Any] = []
        self._token_range: range | None = None
        self._tokens, self._is_in_range = 0, True

    def attach(self, roots: list[tuple[str, Any]], token_range: range | None) -> None:
        self._roots = [root for _, root in roots]
        self._token_range, self._tokens, self._is_in_range = token_range, 0, token_range is None
        for prefix, root in roots:
            cells = list(root.cells_and_names())
            for _, cell in cells:
                primitives = {**vars(cell), **getattr(cell, "_primitives", {})}.items()
                self._names |= {id(own): name for name, own in primitives if isinstance(own, mindspore.ops.Primitive)}
            recorded = cells[1:]
            # At level mix, the API calls show what the root computes by itself.
            if self._step.config.level == "L0" or not recorded:
                recorded.append(("root", root))
            for path, cell in recorded if self._step.config.level != "L1" else ():
                self._names[id(cell)] = f"Cell.{prefix}{path}.{type(cell).__name__}"
        self._wrap_all()

    def detach(self) -> None:
        self._replaced.restore_all()
        self._is_in_range = True
        self._run(self._gradients.close_all)
        self._names, self._roots = {}, []

    def call_api(self, operator: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._position.hidden or not (self._has_apis and self._step.is_on and self._is_in_range):
            return function(*args, **kwargs)
        self._position.hidden += 1
        try:
            return self._record(operator, function, (args, kwargs), None)
        finally:
            self._position.hidden -= 1

    def save(self, value: object, name: str, with_gradients: bool) -> None:
        self._save_any_time(name, value)
        for tensor in tensors_in(value) if with_gradients else ():
            if (node := tensor._grad_node) is not None:
                node.register_prehook(functools.partial(self._save_gradient, f"{name}_grad", tensor._output_index))

    def end_step(self) -> None:
        self._gradients.unhook()

    def _save_gradient(self, name: str, index: int, gradients: Any) -> None:
        self._save_any_time(name, gradients[index])

    def _save_any_time(self, name: str, value: object) -> None:
        self._session.run_for_save(self._step, lambda: self._step.record_saved_value(name, value))

    def _wrap_all(self) -> None:
        self._replaced.wrap(Cell, "__call__", self._cell_wrapper)
        self._replaced.wrap(_COMPILER._JitExecutor, "__call__", self._jit_wrapper)
        if self._has_apis:
            for api in api_names.functions():
                operator = f"{api.prefix}.{api.name}" if self._wants(api.name, api.risk) else None
                if api.risk is not None:
                    self._replaced.wrap(api.owner, api.name, functools.partial(self._api_wrapper, operator))
            for kind in api_names.primitive_classes():
                self._replaced.wrap(kind, "__call__", self._primitive_wrapper)

    def _wants(self, name: str, risk: Risk | None) -> bool:
        if self._risk is Risk.ALL and (name in VIEWS or name == "reshape"):
            return False
        return risk is not None and risk >= self._risk

    def _api_wrapper(self, operator: str | None, function: Function) -> Function:
        """Wrap a function so that it is recorded as `operator`. With None, only hide the primitives that it calls."""

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if operator and not self._position.hidden and tensors_in([args, kwargs]):
                return self.call_api(operator, function, args, kwargs)
            self._position.hidden += 1
            try:
                return function(*args, **kwargs)
            finally:
                self._position.hidden -= 1

        return wrapper

    def _primitive_wrapper(self, function: Function) -> Function:
        def wrapper(primitive: Any, *args: Any, **kwargs: Any) -> Any:
            name, risk = api_names.primitive_name(type(primitive).__name__)
            if not self._wants(name, risk) or self._position.hidden or not tensors_in(args):
                return function(primitive, *args, **kwargs)
            operator = f"Primitive.{self._names.get(id(primitive), name)}.{type(primitive).__name__}"
            return self.call_api(operator, functools.partial(function, primitive), args, kwargs)

        return wrapper

    def _cell_wrapper(self, function: Function) -> Function:
        def wrapper(cell: Any, *args: Any, **kwargs: Any) -> Any:
            if self._token_range is not None and any(cell is root for root in self._roots):
                self._is_in_range, self._tokens = self._tokens in self._token_range, self._tokens + 1
            if id(cell) not in self._names or not (self._step.is_on and self._is_in_range):
                return function(cell, *args, **kwargs)
            parameters = {name: parameter for name, parameter in cell._params.items() if parameter is not None}
            run = functools.partial(function, cell)
            starts_graph = cell.requires_grad and not _COMPILER._pynative_executor.grad_flag()
            return self._record(self._names[id(cell)], run, (args, kwargs), parameters, starts_graph)

        return wrapper

    def _jit_wrapper(self, function: Function) -> Function:
        def unwrapped(executor: Any, *args: Any, **kwargs: Any) -> Any:
            self._replaced.restore_all()  # the compiler reads the source of all that is called
            try:
                return function(executor, *args, **kwargs)
            finally:
                self._wrap_all()

        def wrapper(executor: Any, *args: Any, **kwargs: Any) -> Any:
            self._run(self._step.omit, "the calls inside code that mindspore.jit compiles are not recorded")
            operator = f"Jit.{getattr(executor.fn, '__name__', 'function')}"
            return self.call_api(operator, functools.partial(unwrapped, executor), args, kwargs)

        return wrapper

    def _record(
        self,
        operator: str,
        function: Function,
        arguments: Any,
        parameters: Mapping[str, Any] | None,
        starts_graph: bool = False,
    ) -> Any:
        """Run a call and record it. `parameters` are None for an API call.

        A cell that is given to `grad` starts the graph within its call, so its inputs have their nodes only afterwards.
        """
        position, (args, kwargs) = self._position, arguments
        enclosing, call = position.cell, self._step.identify(operator, position.cell)
        begun: list[tuple[PendingRecord | None, Inputs | None]] = []
        self._run(lambda: begun.append(self._begin(call, args, kwargs)))
        position.cell = enclosing if parameters is None else call
        try:
            result = function(*args, **kwargs)
        except BaseException:
            for record, _ in begun:  # it keeps its inputs
                self._run(self._step.close, call, Phase.FORWARD, record)
            raise
        finally:
            position.cell = enclosing
        for record, inputs in begun:
            if starts_graph and self._step.wants_backward:
                inputs = Inputs([own for own in tensors_in(arguments) if own._grad_node and own._grad_node.is_leaf()])
            self._run(self._end, call, record, inputs, result, parameters)
        return result

    def _begin(self, call: CallId, args: Any, kwargs: Any) -> tuple[PendingRecord | None, Inputs | None]:
        if record := self._step.open(call, Phase.FORWARD, sys._getframe(1)):
            self._step.describe_inputs(record, args, kwargs)
        if not (self._step.wants_backward and _COMPILER._pynative_executor.requires_grad()):
            return record, None
        floats = [tensor for tensor in tensors_in([args, kwargs]) if tensor.is_floating_point() or tensor.is_complex()]
        return record, Inputs([tensor for tensor in floats if not call.is_module or tensor._grad_node is not None])

    def _end(
        self, call: CallId, record: PendingRecord | None, inputs: Inputs | None, result: Any, parameters: Any
    ) -> None:
        if record:
            self._step.describe_results(record, result, parameters)
        self._step.close(call, Phase.FORWARD, record)
        if inputs:
            self._gradients.watch(call, inputs, tensors_in(result))
            self._gradients.watch_parameters(call, parameters or {})

    def _run(self, work: Function, *args: Any) -> None:
        """Do the recorder's own work, unrecorded. An error in it ends the recording, and not the training."""
        if self._step.is_on and self._is_in_range:
            self._position.hidden += 1
            try:
                work(*args)
            except Exception as error:
                self._session.fail(error)
            finally:
                self._position.hidden -= 1
