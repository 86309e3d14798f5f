"""The keys of `config.json`, from every version of mindstudio-probe. The descriptions are what editors show."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

from msprobe.config.config_json.fields import (
    Bounds,
    Count,
    DataMode,
    Files,
    Limit,
    Names,
    NumberList,
    NumberRanges,
    PathText,
    Patterns,
    Port,
    SummaryMode,
)

Task = Literal[
    "statistics",
    "tensor",
    "overflow_check",
    "structure",
    "free_benchmark",
    "grad_probe",
    "run_ut",
    "acc_check",
    "diff_check",
    "nan_check",
    "exception_dump",
]
TASKS: tuple[Task, ...] = get_args(Task)
JitterDtype = Literal["bfloat16", "float16", "float32"]
COMMENT = r"^(_|#|//|\$schema$|\$?comments?$)"  # JSON has no comments, so people write such keys


def _key(default: Any, description: str, alias: str | None = None) -> Any:
    return Field(default, description=description, alias=alias)


class Section(BaseModel):
    model_config = ConfigDict(
        strict=True, extra="forbid", frozen=True, json_schema_extra={"patternProperties": {COMMENT: {}}}
    )


class Slice(Section):
    dim: int = _key(0, "The axis to cut.")
    begin: int = _key(0, "The first index to keep.")
    end: int | None = _key(None, "The index after the last one to keep.")
    size: Count | None = _key(None, "Cut only tensors of this length along the axis.")


class Filters(Section):
    scope: Names = _key([], "The first and the last call to record, or one call, by full name.")
    names: Patterns = _key([], "Record only calls whose name holds one of these.", alias="list")
    data_mode: DataMode = _key(["all"], "The directions and the sides of a call to record.")


class Values(Filters):
    summary_mode: SummaryMode = _key("statistics", "md5 adds a CRC-32 of each tensor, and xor an XOR of its bytes.")
    slices: list[Slice] = _key([], "Record only a part of each tensor.", alias="slice")
    request_id: str | None = _key(None, "Record only this request's tokens; needs start(scheduled_tokens=...).")


class Statistics(Values):
    tensor_list: Names = _key([], "Also save the tensors of calls whose name holds one of these.")
    device: Literal["host", "device"] = _key("host", "MindSpore graphs only: where statistics are computed.")
    precision: Literal["high", "low"] = _key("high", "MindSpore graphs only.")


class Transport(Section):
    nfs_path: PathText = _key("", "A folder that both sides of an online check share. It overrides host and port.")
    host: str = _key("", "The address of the receiving side.")
    port: Port = _key(-1, "The port of the receiving side.")
    tls_path: PathText = _key("", "A folder with this side's key and certificate. Empty for plain TCP.")


class Tensors(Transport, Values):
    file_format: Literal["npy", "bin"] = _key("npy", "MindSpore graphs only: PyTorch tensors are saved as .pt.")
    backward_input: Files = _key([], "Level L2 only: saved gradients that drive a backward kernel.")
    online_run_ut: bool = _key(False, "Send calls to a checker in place of saving them.")
    bench_path: PathText = _key("", "An earlier md5 dump to check against while recording.")
    diff_nums: Limit = _key(1, "With bench_path: stop after this many differences. -1 for no limit.")
    custom_api: Names = _key([], "ACL graphs only: functions to record, by dotted path.")


class OverflowCheck(Filters):
    overflow_nums: Limit = _key(1, "How many calls that produce NaN or an infinity to record. -1 for no limit.")
    check_mode: Literal["all", "aicore", "atomic"] = _key("all", "MindSpore graphs before 2.3 only.")


class NanCheck(Filters):
    tensor_list: Names = _key([], "Also save the tensors of calls whose name holds one of these.")


class DiffCheck(Values):
    bench_path: PathText = _key("", "An earlier md5 dump to check against while recording.")
    diff_nums: Limit = _key(1, "Stop after this many differences. -1 for no limit.")


class FreeBenchmark(Section):
    scope: Names = _key([], "The calls to perturb, by full name.")
    names: Names = _key([], "Perturb only calls whose name holds one of these.", alias="list")
    fuzz_device: Literal["npu", "cpu"] = _key("npu", "Where the second run happens: npu is the model's own device.")
    pert_mode: Literal["improve_precision", "add_noise", "bit_noise", "change_value", "no_change", "to_cpu"] = _key(
        "improve_precision", "How the input is perturbed."
    )
    handler_type: Literal["check", "fix"] = _key("check", "fix hands the perturbed result on to the model.")
    fuzz_level: Literal["L1"] = _key("L1", "Only API calls can be perturbed.")
    fuzz_stage: Literal["forward", "backward"] = _key("forward", "The pass to check.")
    if_preheat: bool = _key(False, "Learn thresholds from the first steps.")
    preheat_step: Count = _key(15, "How many steps to learn from.")
    max_sample: Count = _key(20, "How many calls of each API to learn from.")


class Replay(Section):
    white_list: Names = _key([], "Replay only these APIs, such as conv2d. Empty for all.")
    black_list: Names = _key([], "Never replay these APIs.")
    error_data_path: PathText = _key("./", "Where the tensors of failed calls are saved.")


class OnlineReplay(Transport, Replay):
    is_online: bool = _key(False, "Receive calls from a running job.")
    rank_list: list[Annotated[int, Field(ge=0)]] = _key([], "The ranks that send.")


class GradProbe(Section):
    grad_level: Literal["L0", "L1", "L2"] = _key("L1", "How much to keep of each gradient.")
    param_list: Names = _key([], "The parameters to watch, as named_parameters() gives them. Empty for all.")
    bounds: Bounds = _key([-1, 0, 1], "The edges of the histogram.")


class Load(Section):
    path: PathText = Field(min_length=1, description="The dump to take inputs from.")
    modules: Names = _key([], "The module calls whose inputs are replaced, by full name.")
    select: Names = _key([], 'Isolate the modules whose path or class fits one of these, such as "*.mlp".')
    depth: Count | None = _key(None, "Isolate the modules whose path has this many parts, and leaves above them.")
    step: NumberList = _key(NumberRanges(), "The steps to take them from. Empty for the current one.")
    rank: NumberList = _key(NumberRanges(), "The ranks to take them from. Empty for the current one.")
    dump_after_load: bool = _key(False, 'Record as well. Without "modules", the run is always recorded.')

    @property
    def is_recorded(self) -> bool:
        return self.dump_after_load or not self.modules


class Jitter(Section):
    dtype: JitterDtype = Field(description="The dtype whose rounding is imitated.")
    seed: Annotated[int, Field(ge=0, lt=2**31)] = _key(0, "Another seed gives another control.")


class Config(Section):
    """What msprobe records. Only the section that `task` names is used."""

    task: Task = _key("statistics", "What to do with each call.")
    dump_path: PathText = _key("", "The folder to write into. A relative path starts at the working folder.")
    rank: NumberList = _key(NumberRanges(), 'The ranks that record, such as [0, "2-5"]. Empty for all.')
    step: NumberList = _key(NumberRanges(), "The steps that record, counted from 0 by step(). Empty for all.")
    level: Literal["L0", "L1", "L2", "mix", "debug"] = _key(
        "L1", "L0: modules. L1: API calls. mix: both. debug: only save(). L2: NPU kernels."
    )
    risk_level: Literal["ALL", "FOCUS", "CORE"] = _key(
        "ALL", "ALL: calls that write values. FOCUS: no copies, casts or constructors. CORE: heavy operators."
    )
    extra_info: bool = _key(True, "Write stack.json and construct.json.")
    dump_enable: bool | None = _key(None, "If given, this file is read again when it changes; false pauses.")
    enable_dataloader: bool = _key(
        False, "Follow the DataLoader and the optimizer, in place of start(), stop() and step()."
    )
    custom_op_namespaces: Names = _key(["_C_ascend"], "Every torch.ops namespace is recorded; aten only if listed.")
    async_dump: bool = _key(False, "No effect: statistics always stay on the device until the step ends.")
    precision: Literal["low", "high"] = _key("low", "No effect: statistics are always summed in float32 or better.")
    seed: Annotated[int, Field(ge=0, lt=2**32)] = _key(1234, "No effect: call seed_all().")
    is_deterministic: bool = _key(False, "No effect: call seed_all(mode=True).")
    acl_config: PathText = _key("", "Level L2 only: the ACL dump settings.")
    load: Load | None = _key(None, "Give modules the inputs that a bench recorded: by default, every leaf module.")
    jitter: Jitter | None = _key(None, "Change each result by a rounding error, to record a control. PyTorch only.")

    statistics: Statistics = Statistics()
    tensor: Tensors = Tensors()
    overflow_check: OverflowCheck = OverflowCheck()
    structure: Section = Section()
    free_benchmark: FreeBenchmark = FreeBenchmark()
    grad_probe: GradProbe = GradProbe()
    run_ut: OnlineReplay = OnlineReplay()
    acc_check: OnlineReplay = OnlineReplay()
    diff_check: DiffCheck = DiffCheck()
    nan_check: NanCheck = NanCheck()
    exception_dump: Section = Section()

    @property
    def section(self) -> Section:
        section: Section = getattr(self, self.task)
        return section

    def effective(self) -> dict[str, Any]:
        """Return every setting that is in force, defaults included. The result is a valid config itself."""
        idle: set[str] = {task for task in TASKS if task != self.task}
        return self.model_dump(by_alias=True, exclude=idle, exclude_none=True, warnings=False)
