"""The order in which calls ran, which a dump's order is not always."""

from msprobe.comparison.results import CallPair
from msprobe.dump.model import Phase


def causal_order(calls: list[CallPair]) -> list[CallPair]:
    """Sort calls as they ran. Parameter gradients are recorded ahead of their backward call, and move behind it."""
    places = list(map(float, range(len(calls))))
    next_backward: dict[str, int] = {}
    last_backward = 0
    for index in reversed(range(len(calls))):
        call = calls[index].target
        if call.is_forward:
            next_backward.pop(call.operator, None)  # that one belongs to a later micro-batch
        elif call.phase is Phase.BACKWARD:
            next_backward[call.operator] = index
            last_backward = last_backward or index
        elif call.phase is Phase.PARAMETER_GRADIENTS:
            # mindstudio-probe 8.x has one record per step, without a number, right after the module's forward.
            is_whole_step = call.name.endswith(call.phase.value)
            places[index] = max(index, last_backward if is_whole_step else next_backward.get(call.operator, 0)) + 0.5
    return [calls[index] for index in sorted(range(len(calls)), key=places.__getitem__)]
