"""The rows that a data mapping lists. They pair as it says, whatever alignment would make of them."""

from collections.abc import Mapping

from msprobe.comparison.alignment.renaming import MappingEntry, Usage
from msprobe.comparison.results import CallPair
from msprobe.dump.model import Call, Role, Value


class ListedRows:
    def __init__(self, target: list[Call], bench: list[Call], rows: Mapping[str, str | None], usage: Usage) -> None:
        self.partners: dict[str, Call] = {}  # by the name of the target's call: where its listed outputs lead
        self._listed: dict[int, Value | None] = {}
        if not rows:
            return
        targets, benches = _by_row_name(target), _by_row_name(bench)
        for name, partner_name in rows.items():
            if name not in targets:
                continue
            call, value = targets[name]
            partner_call, partner = benches.get(partner_name or "", (None, None))
            entry = MappingEntry("data_mapping", name)
            usage[entry] = usage.get(entry, False) or partner is not None or partner_name is None
            self._listed[id(value)] = partner
            if partner_call and (value.role is Role.OUTPUT or call.name not in self.partners):
                self.partners[call.name] = partner_call

    def apply(self, pairs: list[CallPair]) -> set[int]:
        """Give each listed row its partner, and return the `id` of each value of the bench that was taken."""
        taken = {id(value) for value in self._listed.values() if value}
        if not self._listed:
            return taken
        for pair in pairs:
            for row in pair.rows:
                row.bench = self._listed.get(id(row.target), row.bench)
        used = {id(row.bench) for pair in pairs for row in pair.rows}
        for pair in pairs:
            pair.bench_only = [value for value in pair.bench.values if id(value) not in used] if pair.bench else []
            used.update(map(id, pair.bench_only))
        return taken


def _by_row_name(calls: list[Call]) -> dict[str, tuple[Call, Value]]:
    """Index the values by both their names: a keyword argument has one in tensor dumps, and another in the rest."""
    return {
        name: (call, value)
        for call in calls
        for value in call.values
        for name in (f"{call.name}.{value.slot}", value.name)
    }
