"""What a comparison of two monitored runs says beside its finding: the effect, what is left open, and what to run."""

import math
import shlex
from collections.abc import Iterator, Sequence

from msprobe.comparison.results import Course, Kind
from msprobe.diagnosis.long_runs.events import Event
from msprobe.diagnosis.long_runs.parting import PairOutcome
from msprobe.dump.curves.model import Description, Quantity, Steps


def describe_effects(course: Course) -> list[str]:
    first, last = course.steps[-2], course.steps[-1] - 1
    ends = [losses[-1] for losses in course.losses.values()]
    facts = [f"the loss is {ends[0]:.6g} against {ends[1]:.6g}"] if len(ends) == 2 else []
    if math.isfinite(distance := course.curves.get("gradients", [math.nan])[-1]):
        facts.append(f"the gradients lie {distance:.1e} apart")
    where = f"at step {last}" if first == last else f"in steps {first} to {last}"
    return [f"at the end, {where}, {', and '.join(facts)}"] if facts else []


def describe_unjudged(outcomes: Sequence[PairOutcome], parting: Event | None, steps: Steps) -> Iterator[str]:
    drifted_at = min((each.drifted_at for each in outcomes if each.drifted_at is not None), default=None)
    if drifted_at is not None and (parting is None or drifted_at < parting.step):
        yield (
            f"by step {drifted_at} the runs have drifted so far apart that even a large fault may not stand out, "
            "without any sudden change before. To check later steps, start both from one checkpoint"
        )
    if parting and parting.step < steps[-1]:
        yield f"the steps after step {parting.step} are not judged, since they follow from it"


def describe_sensitivity(outcomes: Sequence[PairOutcome]) -> Iterator[str]:
    limits = [each.last_limit for each in outcomes if math.isfinite(each.last_limit)]
    if limits and not any(each.parting or each.drifted_at for each in outcomes):
        yield f"by the last step, a fault had to change a typical gradient by {max(limits):.1e} to stand out"


def record_command(run: Description, step: int) -> str:
    """Return the command that records one step in full. It counts from the step at which the run began."""
    setup = run.setup or {}
    script, environment = setup.get("command"), setup.get("environment")
    is_known = isinstance(script, list) and script and str(script[0]).endswith(".py")
    ranks = environment.get("world_size") if isinstance(environment, dict) else None
    starter = ["torchrun", f"--nproc-per-node={ranks}"] if isinstance(ranks, int) and ranks > 1 else ["python"]
    options = "--task", "tensor", "--step", str(step - run.steps[0]), "-o", _dump_name(step)
    words = list(map(str, script)) if script and is_known else ["train.py"]
    return shlex.join(["msprobe", "record", *options, "--", *starter, *words])


def describe_next_steps(parting: Event | None) -> Iterator[str]:
    is_in_pass = parting and parting.channel.key.quantity in (Quantity.OUTPUT, Quantity.GRADIENT)
    if parting and is_in_pass and parting.kind is not Kind.UPDATE:
        replay = shlex.join(["msprobe", "compare", _dump_name(parting.step), "--replay"])
        yield f"to name a wrong kernel, run the `repro` command for the target, and then `{replay}`"
        yield "if that passes, the scripts differ: record the same step of the bench too, and compare the two dumps"


def _dump_name(step: int) -> str:
    return f"step{step}_dump"
