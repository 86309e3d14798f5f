"""One step of one model as a table: its operators in the order in which they ran, and what is missing."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from msprobe.ascend.compare.operator_records import OperatorCall, OperatorTable
from msprobe.ascend.compare.partners import Partners, Rules, Side
from msprobe.ascend.graph.fusion import Node
from msprobe.comparison.results import CallPair, Row, Table
from msprobe.dump.model import Phase, Role, Tensor

ABSENT = "*"
_FUSED = "Ascend.Fused"  # of no family: its error is judged as that of work which the dump does not show


def fill_table(table: OperatorTable, target: Side, bench: Side, rules: Rules) -> None:

    table.target_is_device, table.bench_is_device = target.is_device, bench.is_device
    partners, selects = Partners(bench, rules, table.network), table.network.selects
    nodes = list(_once_each(rules.graph.nodes, target)) if rules.graph else _nodes_of(target)
    hidden = _inside_l1_groups(nodes, target)
    shared = Counter(target.files.key_of(node.name) for node in nodes)
    namesakes = [node.name for node in nodes if (key := target.files.key_of(node.name)) and shared[key] > 1]
    last = max((node.sequence for node in nodes), default=0)
    for node in nodes:
        if selects is None or selects(node.sequence, last):
            table.calls.append(_pair(node, target, bench, partners, rules, node.name in hidden))
    summary = table.summary
    summary.notes += [*partners.remarks, *target.files.notes, *bench.files.notes]
    if partners.shortened:
        limit = table.network.max_elements
        summary.unmatched.append(f"of {partners.shortened:,} tensors, only the first {limit:,} elements were compared")
    summary.unmatched += _listed("the inputs of FFTS+ slices were not compared in", sorted(target.unjoined_inputs))
    if selects is None:
        known = {target.files.key_of(node.name) for node in nodes}
        strangers = [key for key in (*target.files.dumps, *target.files.truths) if key not in known]
        summary.unmatched += _listed("the graph does not have", strangers)
        if partners.by_name:
            _add_bench_only(table, target, bench, partners)
        else:
            dumped = [node for node in nodes if target.tensors(node.name) and node.name not in hidden]
            untaken = partners.untaken(dumped if rules.graph else None)
            table.bench_only_rows = len(untaken)
            summary.unmatched += _listed("only the bench has", untaken)
    if namesakes:
        summary.unmatched.append(f"one file may be the dump of any of {', '.join(namesakes)}")
    may_stop_early = selects is None and rules.graph and not partners.by_name
    _record_gaps(table, {node.name for node in nodes if may_stop_early and partners.of_outputs(node)})


def _nodes_of(side: Side) -> list[Node]:
    types = {key: files[0].name.type for key, files in side.files.dumps.items()} or dict.fromkeys(side.files.truths, "")
    return [Node(name, kind, (name,), number, group=number) for number, (name, kind) in enumerate(types.items())]


def _once_each(nodes: list[Node], target: Side) -> Iterator[Node]:
    """The graph may list each slice of an operator, whose dumps have been joined."""
    seen = set()
    for node in nodes:
        key = target.files.key_of(node.name)
        if key not in seen or "_lxslice" not in node.name:
            yield node
        seen.add(key or "")


def _inside_l1_groups(nodes: list[Node], target: Side) -> set[str]:
    order = {key: place for place, key in enumerate(target.files.dumps)}
    groups: dict[str, list[tuple[int, str]]] = {}
    for node in nodes:
        if node.l1_group and (key := target.files.key_of(node.name)) in order:
            groups.setdefault(node.l1_group, []).append((order[key or ""], node.name))
    return {name for members in groups.values() for _, name in sorted(members)[1:-1]}


def _pair(node: Node, target: Side, bench: Side, partners: Partners, rules: Rules, is_hidden: bool) -> CallPair:
    originals = node.originals
    if quantization := rules.quantization:
        earlier = (found.originals if (found := quantization.find(name)) else (name,) for name in originals)
        originals = tuple(dict.fromkeys(name for names in earlier for name in names))
    call = OperatorCall(node.name, _FUSED, node.sequence, Phase.FORWARD, [], type=node.type, group=node.group)
    call.sequence, call.originals, call.has_kernel = node.sequence, originals, node.has_kernel
    tensors = target.tensors(node.name)
    if is_hidden:
        call.remark, call.has_kernel = "it lies inside an L1 fusion, whose first and last operators are compared", False
    elif not tensors:
        call.remark = "it has no dump" + ("" if node.has_kernel else f", as its type, {node.type}, runs no kernel")
    if call.remark:
        return CallPair(call, None, [], [])
    rows = [partners.row(node, found) for found in tensors.values()]
    call.values = [row.target for row in rows]
    if partners.by_name and not bench.tensors(node.name):
        call.originals, call.remark = (), "the bench has no dump of it"
        return CallPair(call, None, rows, [])
    if len(node.originals) <= 1 and all(row.bench for row in rows if row.target.role is Role.INPUT):
        call.operator = f"Ascend.{node.type}"
    return CallPair(call, replace(call, values=[row.bench for row in rows if row.bench]), rows, [])


def _add_bench_only(table: Table, target: Side, bench: Side, partners: Partners) -> None:
    keys = list(bench.files.dumps)
    alone = [key for key in keys if key not in target.files.dumps]
    untaken = [
        f"{key}:{slot.replace('.', ':')}"
        for key in keys
        for slot in bench.tensors(key)
        if key in target.files.dumps and (key, slot) not in partners.taken
    ]
    table.bench_only_rows = len(untaken) + sum(len(bench.tensors(key)) for key in alone)
    table.summary.unmatched += _listed("only the bench has", [*alone, *untaken])
    last = table.calls[-1] if table.calls else None
    if last and last.bench and alone and alone[-1] == keys[-1]:
        table.absent.append(f"the target stops early: after {last.target.name}, the bench goes on to {keys[-1]}")
    for key in alone:
        call = OperatorCall(ABSENT, _FUSED, 0, Phase.FORWARD, [], type=bench.files.dumps[key][0].name.type)
        call.group, call.originals, call.remark = len(table.calls), (key,), "the target has no dump of it"
        table.calls.append(CallPair(call, None, [], []))


def _record_gaps(table: Table, checkable: set[str]) -> None:
    """`checkable` are the operators for whose outputs the bench has something."""
    calls = [pair.target for pair in table.calls if isinstance(pair.target, OperatorCall)]
    kernels = [call for call in calls if call.has_kernel and call.name != ABSENT]
    missing = [call.name for call in kernels if not call.values]
    unmatched = table.summary.unmatched
    unmatched += _listed("the target has no dump of", missing)
    unmatched += _listed("only the target has", [call.name for call in calls if call.values and call.remark])
    alone = [row.target.name for pair in table.calls if pair.bench for row in pair.rows if not row.bench]
    unmatched += _listed("the bench has nothing for", alone)
    if not any(row.bench and not _is_empty(row) for row in table.rows()):
        table.absent.append("nothing was compared: no tensor of the target has a partner")
    elif checkable.intersection(missing) and missing == [call.name for call in kernels[-len(missing) :]]:
        table.absent.append(f"the target stops early: its graph has no dump from {missing[0]} on")


def _is_empty(row: Row) -> bool:
    return type(row.target.content) is Tensor and 0 in row.target.content.shape


def _listed(lead: str, names: list[str]) -> list[str]:
    return [f"{lead} {name}" for name in names]
