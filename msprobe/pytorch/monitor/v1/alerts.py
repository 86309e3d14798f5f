"""The rules of a config's `alert`, which test each number that `TrainerMon` writes."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import pairwise

from msprobe.config.monitors.schema import AlertRule

_HISTORY, _SHORTEST_HISTORY = 20, 3  # steps
_COLLAPSE = 10  # a healthy norm often halves early in a training, so a fall must be larger than a rise


class Alerts:
    def __init__(self, rules: Sequence[AlertRule]) -> None:
        self._rules = rules
        self._norms: dict[str, deque[float]] = {}  # for each tag, the latest ones that are finite and above zero

    def check(self, tag: str, step: int, values: Mapping[str, float]) -> str | None:
        """Return the message of the first rule that fires on one row's numbers, or None."""
        history = self._norms.setdefault(tag, deque(maxlen=_HISTORY))
        message = None
        for rule in self._rules:
            if fired := _fire(rule, values, history):
                op, words = fired
                message = f"Rule {rule.rule_name} reports anomaly signal in {(tag, op)} at step {step}, {words}."
                break
        if 0 < (norm := values.get("norm", 0)) < math.inf:
            if message:  # the norm may have moved for good, and one jump must not widen the limits for 20 steps
                history.clear()
            else:
                history.append(norm)
        return message


def _fire(rule: AlertRule, values: Mapping[str, float], history: Sequence[float]) -> tuple[str, str] | None:
    """Return the statistic on which the rule fires, and the words for its value."""
    threshold = math.inf if rule.args.threshold is None else rule.args.threshold
    if rule.rule_name == "AnomalyNan":
        wrong = (op for op, value in values.items() if not math.isfinite(value) or abs(value) > threshold)
        return next(((op, f"current value {values[op]}") for op in wrong), None)
    if "norm" in values and len(history) >= _SHORTEST_HISTORY and _is_turbulent(values["norm"], history, threshold):
        return "norm", f"current value {values['norm']}, history mean {sum(history) / len(history)}"
    return None


def _is_turbulent(norm: float, history: Sequence[float], threshold: float) -> bool:
    """Say whether a norm leaves its recent range by more than the threshold and its usual changes allow."""
    changes = [math.log(later / earlier) for earlier, later in pairwise(history)]
    usual_change = math.sqrt(sum(change**2 for change in changes) / len(changes))
    # Few steps say little about the usual change, so the factor starts wide, as that of Student's t does.
    explained = math.exp(min(usual_change * (4 + 40 / len(changes) ** 2), 700))
    rise = max(1 + threshold, explained)
    return norm > max(history) * rise or norm < min(history) / max(rise, _COLLAPSE)
