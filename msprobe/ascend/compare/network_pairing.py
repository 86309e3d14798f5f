"""Pairing the operator dumps under two paths, into one table for each device and model."""

from pathlib import Path

from msprobe.ascend.compare.operator_records import OperatorTable
from msprobe.ascend.compare.operator_request import OperatorRequest
from msprobe.ascend.compare.operator_table import fill_table
from msprobe.ascend.compare.partners import DumpSide, Graphs
from msprobe.ascend.graph.fusion import Graph, read_graph_json
from msprobe.ascend.graph.operator_files import OperatorFiles, find_operator_files, find_step_folders
from msprobe.comparison.plan.dump_pairs import DumpPair, Place, Plan
from msprobe.comparison.plan.pairing import Paired
from msprobe.comparison.results import Summary
from msprobe.core.errors import UserError
from msprobe.core.pools.pool import Pool
from msprobe.dump.model import Dump, Format, Mode


class NetworkPairing:
    def __init__(self, request: OperatorRequest) -> None:
        options = request.network
        if options.bench_fusion and not options.fusion:
            raise UserError("the bench's graph was given without the target's", "add the fusion rule file")
        if options.selects and not options.fusion:
            raise UserError("operators are chosen by their ids in the graph", "add the fusion rule file")
        self._options = options
        self._notes: list[str] = []
        self._graphs: dict[Path, list[Graph]] = {}
        self.plan = self._plan_pairs(request)
        self._sides = {pair: self._open(pair) for pair in self.plan.pairs if pair.target and pair.bench}

    def pair_calls(self, pair: DumpPair, pool: Pool | None = None) -> Paired:
        table = OperatorTable(pair.place, pair.target, pair.bench, Mode.TENSOR, network=self._options)
        if pair.target is None or pair.bench is None:
            table.absent.append(pair.missing or "")
            return Paired(table)
        target, bench, graphs = self._sides[pair]
        fill_table(table, DumpSide(target), DumpSide(bench), graphs)
        if pair.target.samefile(pair.bench):
            table.summary.notes.append(f"target and bench are the same, {pair.target}")
        if target.dumps and bench.truths and not graphs.target:
            table.summary.notes.append("without a fusion rule file, only outputs pair, by the names in their headers")
        dumps = [Dump(path, Mode.TENSOR, [], path, format=Format.OPERATORS) for path in (pair.target, pair.bench)]
        return Paired(table, (dumps[0], dumps[1]))

    def finish(self, summary: Summary) -> None:
        summary.unmatched[:0] = self.plan.skipped
        summary.notes[:0] = self._notes

    def _plan_pairs(self, request: OperatorRequest) -> Plan:
        targets, benches = (self._find_last_steps(root, request) for root in (request.target, request.bench))
        if len(targets) == len(benches) == 1:
            ((target,), (bench,)) = targets.values(), benches.values()
            return Plan([DumpPair(_place_of(target, is_in_tree=target != request.target), target, bench)])
        is_shared = len(benches) == 1 and not find_operator_files(next(iter(benches.values()))).dumps
        plan = Plan()
        for model in dict.fromkeys([*targets, *([] if is_shared else benches)]):
            own, other = targets.get(model), next(iter(benches.values())) if is_shared else benches.get(model)
            missing = None if own and other else f"the {'bench' if own else 'target'} has no {'/'.join(model)}"
            plan.pairs.append(DumpPair(_place_of(own or benches[model], is_in_tree=True), own, other, missing))
        return plan

    def _find_last_steps(self, root: Path, request: OperatorRequest) -> dict[tuple[str, ...], Path]:
        """Return the folder `DEVICE/MODEL/ID/STEP` of the last chosen step, by device and model."""
        folders = find_step_folders(root)
        if folders == [root]:
            return {(): root}
        models: dict[tuple[str, ...], list[tuple[int, Path]]] = {}
        for folder in folders:
            place = _place_of(folder, is_in_tree=True)
            if place.step is None or place.rank is None:
                cause = f"{root} holds tensors in {folder}, which is no DEVICE/MODEL/ID/STEP"
                raise UserError(cause, "name the folder you mean")
            if place.step in (request.steps or [place.step]) and place.rank in (request.ranks or [place.rank]):
                models.setdefault(place.label[:2], []).append((place.step, folder))
        if not models:
            raise UserError(f"{root} has none of the chosen steps and devices", "choose others with --step and --rank")
        for steps in models.values():
            steps.sort()
            if len({step for step, _ in steps}) < len(steps):
                raise UserError(f"{root} holds several recordings of one model and step", "name one of them")
            if len(steps) > 1:
                last = steps[-1][1]
                self._notes.append(f"of {len(steps):,} steps, the last was taken, {last}; --step chooses another")
        return {model: steps[-1][1] for model, steps in sorted(models.items())}

    def _open(self, pair: DumpPair) -> tuple[OperatorFiles, OperatorFiles, Graphs]:
        assert pair.target and pair.bench
        options = self._options
        target, bench = (find_operator_files(path, options.joins_slices) for path in (pair.target, pair.bench))
        if target.truths and bench.dumps:
            raise UserError(f"{pair.bench} holds a device's dumps, and {pair.target} ground truth", "swap the two")
        if pair.target.is_file() and pair.bench.is_file() and not options.fusion:
            _pair_single_files(target, bench)
        graph, quantization = self._load_graph(options.fusion, pair), self._load_graph(options.quantization, pair)
        if bench.dumps and quantization:
            raise UserError("a quantiser's graph was given for two runs of a device", "leave it out")
        if bench.truths and options.bench_fusion:
            raise UserError(f"the bench's graph was given, and {pair.bench} holds ground truth", "leave it out")
        if not graph:
            return target, bench, Graphs(quantization)
        return target, bench, Graphs(graph, quantization, self._load_graph(options.bench_fusion, pair))

    def _load_graph(self, path: Path | None, pair: DumpPair) -> Graph | None:
        if path is None:
            return None
        if path not in self._graphs:
            files = sorted(path.glob("*.json")) if path.is_dir() else [path]
            self._graphs[path] = list(map(read_graph_json, files))
        graphs = self._graphs[path]
        if not path.is_dir():
            return graphs[0]
        model = _place_of(pair.target or path, is_in_tree=True).label[1:2]
        if found := next((graph for graph in graphs if (graph.name,) == model), None):
            return found
        raise UserError(f"no graph in {path} has the name of the model of {pair.target}", "name its JSON file itself")


def _place_of(folder: Path, is_in_tree: bool) -> Place:
    device, model, _, step = ("", "", "", "", *folder.absolute().parts)[-4:]
    if not (is_in_tree and device.isdecimal() and step.isdecimal()):
        return Place(None, None, format=Format.OPERATORS)
    return Place(int(step), int(device), (device, model, step), format=Format.OPERATORS)


def _pair_single_files(target: OperatorFiles, bench: OperatorFiles) -> None:
    """Give two files the same operator name, so that they pair whatever they are called."""
    (name,) = (*target.dumps, *target.truths)
    bench.dumps = dict(zip([name], bench.dumps.values(), strict=False))
    bench.truths = dict(zip([name], bench.truths.values(), strict=False))
    for side in (target, bench) if target.truths else ():
        side.truths[name] = dict(enumerate(side.truths[name].values()))
