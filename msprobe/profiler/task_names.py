"""Classifying a task by its name: its operator type, its activity, and a family that holds across vendors."""

import re
from functools import cache

from msprobe.profiler.profile_records import Activity, Work

LAYOUT, CAST, OTHER = "layout conversion", "cast", "other"
_COLLECTIVE = re.compile(r"hcom|hccl|lccl|[nr]ccl|gloo:|c10d::|record_param_comms|AivKernel", re.IGNORECASE)
_COLLECTIVE_TYPES = ("allreduce", "allgather", "reducescatter", "alltoall", "broadcast", "sendrecv", "send", "reduce")
_COPY = re.compile(r"Mem(cpy|set) |MEMCPY|Memcpy|[SR]?DMA(_|$)|PCIE_DMA|aten::copy_$")
_WAIT = re.compile(
    r"(?i:(event|notify)[_ ](wait|record|reset)|write[_ ]value)|PROFILING_|PLACE_HOLDER|MODEL_(WAIT|EXECUTE)"
)
_CORE = re.compile(r"(KERNEL_)?(AI_?(CORE|CPU|VEC|[CV]$)|MIX_|DSA)")
# Types that end in a digit of their own, ahead of the number that the instance adds.
_VERSIONED = re.compile(r".*(?:[a-zA-Z]V[0-9]|Relu6|Log2|Log10|Exp2|Expm1|Atan2)")
_FUNCTOR = re.compile(r"\w*Functor\w*|\w+_kernel_cuda|\w+(?<!gpu)_kernel_impl|launch_\w+|\w+(?:Ops|KernelImpl)\b")
# In order: `implicit_gemm` and `cudnn::bn_fw` are not what their first word suggests.
_BY_KERNEL = {
    LAYOUT: r"^(TransData|Transpose|TransposeD|TransShape)$|n[chw]{3}Ton[chw]{3}|tensorTransform|^batch_transpose",
    CAST: r"^Cast$",
}
_BY_ANY_NAME = {
    "attention": r"attention|flash|fmha",
    "normalisation": r"(layer|rms|batch|group|instance)_?norm|bn_(fw|bw)|^BN(Training|Infer)|RowwiseMoments|GammaBeta",
    "convolution": r"conv(?!ert)|cudnn|fprop|[dw]grad\b|_[dw]grad_|winograd",
    "matmul": r"mat_?mul|gemm|gemv|cutlass|cublas|nvjet|splitKreduce|aten::((add|badd)?b?mm|linear|(add)?mv)\b",
}


def ascend_work(name: str, kind: str = "", core: str = "") -> Work:
    """Classify an Ascend task. `kind` and `core` are its operator type and `Task Type`, if the source has them."""
    return Work(name, kind or _ascend_type(name), _ascend_activity(name, core))


def is_core(task_type: str) -> bool:
    """Tell whether Ascend's type of a task names a unit that runs kernels."""
    return bool(_CORE.match(task_type.upper()))


def is_notification(name: str) -> bool:
    """Tell whether a task is one of the signals by which the ranks of a collective wait for each other."""
    return name.lower().startswith(("notify_", "notify "))


def without_numbers(work: Work) -> Work:
    """Return what a task has in common with the same task of another step or run."""
    return Work(re.sub("[0-9]+", "", work.name), "", work.activity)


def gpu_work(name: str, is_copy: bool) -> Work:
    return Work(name, name if is_copy else _gpu_type(name), Activity.COPY if is_copy else _activity(name))


def host_work(name: str) -> Work:
    return Work(name, name, _activity(name))


def collective_of(work: Work) -> str:
    """Return the kind of a collective: `allreduce` for both `hcom_allReduce_` and `ncclDevKernel_AllReduce_Sum_f32`."""
    letters = work.name.lower().replace("_", "")
    return next((kind for kind in _COLLECTIVE_TYPES if kind in letters), work.type)


@cache
def _family_by_names(kind: str, name: str, launched_by: tuple[str, ...]) -> str:
    if "aten::_to_copy" in launched_by and kind != "TransData":
        return CAST
    if {"aten::contiguous", "aten::reshape"} & set(launched_by):
        return LAYOUT
    if own := next((family for family, pattern in _BY_KERNEL.items() if re.search(pattern, kind, re.IGNORECASE)), None):
        return own
    texts = (*launched_by, kind, name)
    found = (family for text in texts for family, pattern in _BY_ANY_NAME.items() if re.search(pattern, text, re.I))
    return next(found, OTHER)


def family_of(work: Work) -> str:
    is_host_copy = work.name == "aten::copy_"  # on the CPU, that is how a cast or a change of layout is done
    if work.activity is not Activity.COMPUTE and not is_host_copy:
        return str(work.activity)
    family = _family_by_names(work.type, work.name if "<" in work.name or "::" in work.name else "", work.launched_by)
    return work.activity.value if is_host_copy and family not in (CAST, LAYOUT) else family


def _activity(name: str) -> Activity:
    for pattern, activity in ((_COLLECTIVE, Activity.COMMUNICATION), (_COPY, Activity.COPY), (_WAIT, Activity.WAIT)):
        if pattern.match(name.removeprefix("void ")):
            return activity
    return Activity.COMPUTE


def _ascend_activity(name: str, core: str) -> Activity:
    by_name = _activity(name)
    if core.upper() in ("HCCL", "COMMUNICATION") or by_name is Activity.COMMUNICATION:
        return Activity.COMMUNICATION
    if is_core(core):
        return Activity.COMPUTE
    activity = _activity(core) if by_name is Activity.COMPUTE else by_name
    # A kernel is named after its operator. The runtime's own tasks have none, and are named after their type.
    return Activity.WAIT if activity is Activity.COMPUTE and name == core.removesuffix("_SQE") else activity


def _ascend_type(name: str) -> str:
    """Return the operator type in a name like `aclnnMm_MatMulCommon_MatMulV2`, `trans_Cast_7` or `net/Add-op3`."""
    last = re.sub(r"-op[0-9][0-9_]*$", "", name.rpartition("/")[2][-200:])
    if last.startswith("aclnn") or last.endswith("_MemSet"):
        return last.rpartition("_")[2]
    if last.startswith("atomic_memset"):
        return "MemSet"
    if last.startswith("hcom_"):
        return re.sub(r"_[0-9][0-9_]*$", "", last)
    last = last.removeprefix("trans_")
    versioned = _VERSIONED.match(last)
    is_numbered = versioned and not last[versioned.end() :].strip("_0123456789")
    return versioned[0] if versioned and is_numbered else last.rstrip("_0123456789") or name


def _gpu_type(name: str) -> str:
    """Strip a C++ kernel's name of namespaces, templates and arguments. PyTorch's generic ones keep their functor."""
    plain = name[:4000].replace("(anonymous namespace)::", "")
    head, *rest = re.split("[<(]", plain, maxsplit=1)
    function = head.strip().rpartition(" ")[2].rpartition("::")[2] or name
    if rest and function.startswith("Kernel"):  # CUTLASS
        return re.split("[<>,(]", rest[0])[0].rpartition("::")[2] or function
    is_generic = rest and re.search("elementwise|reduce_kernel|multi_tensor", function)
    functor = _FUNCTOR.search(rest[0]) if is_generic else None
    return f"{function}<{functor[0]}>" if functor else function
