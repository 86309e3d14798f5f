"""Pairing what the modules of an isolated run would have got with what the bench's got.

These records are no calls, so they stay out of the alignment, and follow the module that they belong to.
"""

from dataclasses import replace

from msprobe.comparison.results import CallPair, Row, Table
from msprobe.core.text import counted
from msprobe.dump.model import DISPLACED_SUFFIX, Dump, Phase


class DisplacedInputs:
    def __init__(self, target: Dump) -> None:
        """Take the records out of the target's calls."""
        self._target, self._calls = target, target.calls
        if target.is_isolated:
            target.calls = [call for call in target.calls if not call.is_displaced]

    def add_to(self, table: Table) -> None:
        """Put them among the table's calls, and say how many modules were isolated."""
        if not self._target.is_isolated:
            return
        modules = {(pair.target.operator, pair.target.number, pair.target.phase): pair for pair in table.calls}
        for call in (call for call in self._calls if call.is_displaced):
            module = modules.get((call.operator.removesuffix(DISPLACED_SUFFIX), call.number, call.phase))
            if module and module.bench:
                partners = {row.target.slot: row.bench for row in module.rows}
                rows = [Row(value, partner) for value in call.values if (partner := partners.get(value.slot))]
                twin = replace(module.bench, values=[row.bench for row in rows if row.bench])
                call.stack = module.target.stack
                table.calls.append(CallPair(call, twin, rows, []))
        places = {call.name: place for place, call in enumerate(self._calls)}
        table.calls.sort(key=lambda pair: places.get(pair.target.name, len(places)))
        self._target.calls = [pair.target for pair in table.calls]
        self._describe(table)

    def _describe(self, table: Table) -> None:
        calls = [call for call in self._target.calls if call.phase is Phase.FORWARD]
        isolated, reasons = sum(call.is_isolated for call in calls), [c.not_isolated for c in calls if c.not_isolated]
        if not isolated:
            why = reasons[0] if reasons else 'no module call fits the choice in "load"'
            table.absent.append(f"the target was to be isolated, and no module was: {why}")
            return
        load, names = (self._target.config or {}).get("load"), {call.name for call in calls}
        listed = load.get("modules") if isinstance(load, dict) else None
        for name in map(str, listed if isinstance(listed, list) else ()):
            if name not in names:
                table.summary.unmatched.append(f'{name:.200} is in "load.modules", and the target has no such call')
        others = f", and {len(reasons):,} could not get them" if reasons else ""
        table.summary.notes.append(
            f"the target is an isolated run: {counted(isolated, 'module call')} had the bench's inputs{others}"
        )
