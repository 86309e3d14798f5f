"""Filling the table of one step of one model: its operators in the order in which they ran, and what is missing."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from msprobe.ascend.compare.operator_records import OperatorCall, OperatorTable
from msprobe.ascend.compare.partners import DumpSide, Graphs, Partners, tensor_name
from msprobe.ascend.graph.fusion import Node
from msprobe.comparison.measure.rows import files_of, rows_with_results, source_of
from msprobe.comparison.results import CallPair, Row, Table
from msprobe.core.pools.pool import Pool, Task
from msprobe.dump.model import Dump, Phase, Role, Tensor

_NO_NAME = "*"
_FUSED = "Ascend.Fused"  # no known operator, so its error is judged like that of unrecorded work
_MEASURE_ROW = "msprobe.ascend.compare.operator_metrics:measure_row"
_SLOWER = 10  # a task's time limit follows its size, and these metrics take this much longer than the usual ones


def fill_table(table: OperatorTable, target: DumpSide, bench: DumpSide, graphs: Graphs) -> None:
    table.target_is_device, table.bench_is_device = target.is_device, bench.is_device
    partners, selects = Partners(bench, graphs, table.network), table.network.selects
    nodes = list(_without_repeated_slices(graphs.target.nodes, target)) if graphs.target else _nodes_from_files(target)
    hidden = _hidden_in_l1_groups(nodes, target)
    nodes_by_key = Counter(target.files.key_of(node.name) for node in nodes)
    ambiguous = [node.name for node in nodes if (key := target.files.key_of(node.name)) and nodes_by_key[key] > 1]
    last = max((node.sequence for node in nodes), default=0)
    for node in nodes:
        if selects is None or selects(node.sequence, last):
            table.calls.append(_pair_operator(node, target, partners, node.name in hidden))
    summary = table.summary
    summary.notes += [*partners.remarks, *target.files.notes, *bench.files.notes]
    if partners.shortened:
        limit = table.network.max_elements
        summary.unmatched.append(f"of {partners.shortened:,} tensors, only the first {limit:,} elements were compared")
    summary.unmatched += _sentences("the inputs of FFTS+ slices were not compared in", sorted(target.unjoined_inputs))
    if selects is None:
        unknown = [key for key in (*target.files.dumps, *target.files.truths) if key not in nodes_by_key]
        summary.unmatched += _sentences("the graph does not have", unknown)
        if partners.by_name:
            _add_bench_only(table, target, bench, partners)
        else:
            dumped = [node for node in nodes if target.tensors(node.name) and node.name not in hidden]
            unpaired = partners.unpaired(dumped if graphs.target else None)
            table.bench_only_rows = len(unpaired)
            summary.unmatched += _sentences("only the bench has", unpaired)
    if ambiguous:
        summary.unmatched.append(f"one file may be the dump of any of {', '.join(ambiguous)}")
    may_stop_early = selects is None and graphs.target and not partners.by_name
    _record_gaps(table, {node.name for node in nodes if may_stop_early and partners.find_for_outputs(node)})


def measure_operators(
    table: OperatorTable, target: Dump, bench: Dump, pool: Pool, progress: Callable[[int, int], None]
) -> None:
    """Measure the statistics and metrics of each row in worker processes."""
    rows, tasks = [], []
    scripts = [metric.script for metric in table.network.custom_metrics.values()]
    for row in table.rows():
        sources = source_of(target, row.target), source_of(bench, row.bench)
        if sources[0]:
            size = sum(4 * math.prod(source[3]) for source in sources if source)
            rows.append(row)
            arguments = *sources, table.network.metrics, table.network.custom_metrics
            tasks.append(Task(arguments, size * _SLOWER, (*files_of(sources), *scripts)))
    results = rows_with_results(
        rows, tasks, pool.run(_MEASURE_ROW, tasks), lambda n, total: progress(n // _SLOWER, total // _SLOWER)
    )
    for row, measured in results:
        row.target.content, partner, row.difference, row.metrics = measured
        row.deviation = row.difference and row.difference.deviation
        if row.bench and partner:
            row.bench.content = partner


def _nodes_from_files(side: DumpSide) -> list[Node]:
    types = {key: files[0].name.type for key, files in side.files.dumps.items()} or dict.fromkeys(side.files.truths, "")
    return [Node(name, kind, (name,), number, group=number) for number, (name, kind) in enumerate(types.items())]


def _without_repeated_slices(nodes: list[Node], target: DumpSide) -> Iterator[Node]:
    """Yield each operator once. The graph may list each of its slices, whose dumps have been joined."""
    seen = set()
    for node in nodes:
        key = target.files.key_of(node.name)
        if key not in seen or "_lxslice" not in node.name:
            yield node
        seen.add(key or "")


def _hidden_in_l1_groups(nodes: list[Node], target: DumpSide) -> set[str]:
    order = {key: place for place, key in enumerate(target.files.dumps)}
    groups: dict[str, list[tuple[int, str]]] = {}
    for node in nodes:
        if node.l1_group and (key := target.files.key_of(node.name)) in order:
            groups.setdefault(node.l1_group, []).append((order[key or ""], node.name))
    return {name for members in groups.values() for _, name in sorted(members)[1:-1]}


def _pair_operator(node: Node, target: DumpSide, partners: Partners, is_hidden: bool) -> CallPair:
    originals = node.originals
    if quantization := partners.graphs.quantization:
        earlier = (found.originals if (found := quantization.find(name)) else (name,) for name in originals)
        originals = tuple(dict.fromkeys(name for names in earlier for name in names))
    call = OperatorCall(node.name, _FUSED, node.sequence, Phase.FORWARD, [], type=node.type, group=node.group)
    call.originals, call.has_kernel = originals, node.has_kernel
    tensors = target.tensors(node.name)
    if is_hidden:
        call.remark, call.has_kernel = "it lies inside an L1 fusion, whose first and last operators are compared", False
    elif not tensors:
        call.remark = "it has no dump" + ("" if node.has_kernel else f", as its type, {node.type}, runs no kernel")
    if call.remark:
        return CallPair(call, None, [], [])
    rows = [partners.pair_tensor(node, found) for found in tensors.values()]
    call.values = [row.target for row in rows]
    if partners.by_name and not partners.bench.tensors(node.name):
        call.originals, call.remark = (), "the bench has no dump of it"
        return CallPair(call, None, rows, [])
    if len(node.originals) <= 1 and all(row.bench for row in rows if row.target.role is Role.INPUT):
        call.operator = f"Ascend.{node.type}"
    return CallPair(call, replace(call, values=[row.bench for row in rows if row.bench]), rows, [])


def _add_bench_only(table: Table, target: DumpSide, bench: DumpSide, partners: Partners) -> None:
    keys = list(bench.files.dumps)
    alone = [key for key in keys if key not in target.files.dumps]
    slots = ((key, slot) for key in keys if key in target.files.dumps for slot in bench.tensors(key))
    unpaired = [tensor_name(*slot) for slot in slots if slot not in partners.taken]
    table.bench_only_rows = len(unpaired) + sum(len(bench.tensors(key)) for key in alone)
    table.summary.unmatched += _sentences("only the bench has", [*alone, *unpaired])
    last = table.calls[-1] if table.calls else None
    if last and last.bench and alone and alone[-1] == keys[-1]:
        table.absent.append(f"the target stops early: after {last.target.name}, the bench goes on to {keys[-1]}")
    for key in alone:
        call = OperatorCall(_NO_NAME, _FUSED, 0, Phase.FORWARD, [], type=bench.files.dumps[key][0].name.type)
        call.group, call.originals, call.remark = len(table.calls), (key,), "the target has no dump of it"
        table.calls.append(CallPair(call, None, [], []))


def _record_gaps(table: Table, checkable: set[str]) -> None:
    """Note which dumps are missing. `checkable` are the operators for whose outputs the bench has a tensor."""
    calls = [pair.target for pair in table.calls if isinstance(pair.target, OperatorCall)]
    kernels = [call for call in calls if call.has_kernel and call.name != _NO_NAME]
    missing = [call.name for call in kernels if not call.values]
    unmatched = table.summary.unmatched
    unmatched += _sentences("the target has no dump of", missing)
    unmatched += _sentences("only the target has", [call.name for call in calls if call.values and call.remark])
    alone = [row.target.name for pair in table.calls if pair.bench for row in pair.rows if not row.bench]
    unmatched += _sentences("the bench has nothing for", alone)
    if not any(row.bench and not _is_empty(row) for row in table.rows()):
        table.absent.append("nothing was compared: no tensor of the target has a partner")
    elif checkable.intersection(missing) and missing == [call.name for call in kernels[-len(missing) :]]:
        table.absent.append(f"the target stops early: its graph has no dump from {missing[0]} on")


def _is_empty(row: Row) -> bool:
    return type(row.target.content) is Tensor and 0 in row.target.content.shape


def _sentences(lead: str, names: list[str]) -> list[str]:
    return [f"{lead} {name}" for name in names]
