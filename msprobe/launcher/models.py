"""Finding the models of a script from the modules that it calls, and recording them under names without wrappers."""

import gc
import weakref
from collections import defaultdict
from weakref import WeakKeyDictionary

from torch import nn

from msprobe.capture.session import Session
from msprobe.capture.step import Rank, Step
from msprobe.pytorch.record.bare_names import bare_modules, unwrapped
from msprobe.pytorch.record.control import TorchControl
from msprobe.pytorch.record.loop_hooks import live_instances
from msprobe.pytorch.record.named_model import NamedModel
from msprobe.pytorch.record.recorder import Recorder


class FoundModels:
    """The models in the order of their first calls. The names of all but the first have a prefix."""

    def __init__(self) -> None:
        self.prefixes = WeakKeyDictionary[nn.Module, str]()
        self._count = 0
        self._model_of = WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]]()

    def add(self, called: nn.Module) -> bool:
        """Add the model that a module belongs to, and say whether it is a new one."""
        if called in self._model_of and self._model_of[called]() is not None:
            return False
        if (model := _enclosing_model(called)) is not called:
            del model
            gc.collect()  # a holder that is garbage must not count, since it may be gone in the other run
            model = _enclosing_model(called)
        self._model_of.update(dict.fromkeys([called, *model.modules()], weakref.ref(model)))
        if any(unwrapped(known) is unwrapped(model) for known in self.prefixes):
            return False
        self.prefixes[model] = f"model{self._count}." if self._count else ""
        self._count += 1
        return True


class FindingControl(TorchControl):
    """A recording that is told of each module that the script calls, in place of being given the model."""

    def __init__(self, session: Session) -> None:
        super().__init__(session, None)
        self._found = FoundModels()

    def resume_step(self, model: nn.Module | None) -> None:
        if not self.session.is_due(self._rank()):
            return
        is_new = model is not None and self._found.add(model)
        if self._found.prefixes and (is_new or not self.is_started):
            self._models = self._hold_weakly(list(self._found.prefixes))
            self._start(None, None)

    def begin_training(self) -> None:
        super().begin_training()
        self._found = FoundModels()

    def _new_recorder(self, step: Step) -> Recorder:
        return _BareNameRecorder(self.session, step, self._rank(), self._found)

    def _warn_if_nothing_recorded(self) -> None:
        """Leave that to `msprobe record`, which knows of all processes."""


class _BareNameRecorder(Recorder):
    def __init__(self, session: Session, step: Step, rank: Rank, found: FoundModels) -> None:
        super().__init__(session, step, rank)
        self._found = found

    def _name_model(self, _prefix: str, root: nn.Module) -> NamedModel:
        *inner, whole = bare_modules(root)
        modules = [(part.path, part.module) for part in (whole, *inner)]
        return NamedModel(root, whole.boundary, self._found.prefixes[root], whole.class_name, modules)

    def _include_model(self, _prefix: str, root: nn.Module) -> None:
        prefix, parts = self._found.prefixes[root], list(bare_modules(root))
        for path, module, boundary, class_name in parts:
            # A weight keeps the first name that it gets, which is that from its own module.
            self._name_weights(module, f"{prefix}{path}." if path else prefix)
            self._optimizer_gradients.include(module, prefix + (path or "root"), class_name)
            if self._level == "L0" or (self._level == "mix" and (path or len(parts) == 1)):
                self._modules.include(boundary, prefix + (path or "root"), class_name)
            elif self._level == "mix":
                self._modules.include_if_compiled(boundary, f"{prefix}root")


def _enclosing_model(called: nn.Module) -> nn.Module:
    """Return the largest module that holds `called`. A script may call `model.encoder(x)` or `model.forward(x)`."""
    parents: defaultdict[int, list[nn.Module]] = defaultdict(list)
    for module in live_instances(nn.Module):
        children = vars(module).get("_modules")  # a module that is being built may have none yet
        for child in children.values() if children else ():
            parents[id(child)].append(module)
    holders = [called]
    for holder in holders:
        holders += parents.pop(id(holder), ())
    # Of equals, `max` takes the first. That leaves out a wrapper that is not being called.
    return max(holders, key=lambda holder: sum(1 for _ in bare_modules(holder)))
