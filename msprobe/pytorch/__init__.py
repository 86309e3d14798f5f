"""PyTorch's functions, at the import paths that mindstudio-probe has. Importing them does not import PyTorch."""

# The subpackages `compare` and `monitor` are imported first, so that the functions take over their names for good.
from msprobe.pytorch.compare.distributed_compare import compare_distributed
from msprobe.pytorch.compare.pt_compare import compare
from msprobe.pytorch.debugger import PrecisionDebugger, module_dump, module_dump_end, seed_all
from msprobe.pytorch.graph_dumper import AclGraphDumper
from msprobe.pytorch.model_comparison import compare_models
from msprobe.pytorch.monitor.trainer_mon import TrainerMon
from msprobe.pytorch.monitor.watch_training import monitor
from msprobe.pytorch.numbered_files import acl_save
from msprobe.pytorch.random_calls import random_save
from msprobe.pytorch.torchair_dumps import set_fx_dump_config, set_ge_dump_config

__all__ = [
    "AclGraphDumper",
    "PrecisionDebugger",
    "TrainerMon",
    "acl_save",
    "compare",
    "compare_distributed",
    "compare_models",
    "module_dump",
    "module_dump_end",
    "monitor",
    "random_save",
    "seed_all",
    "set_fx_dump_config",
    "set_ge_dump_config",
]
