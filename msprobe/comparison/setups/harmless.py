"""The settings that change no number. Any setting that is not known to be one of them can matter."""

import re
from functools import cache

from msprobe.comparison.setups.names import plain_name

_PLACE = r"(dirs?|directory|path|folder|file|filename|root|prefix|name|uri|url)"
_HOW_OFTEN = r"(interval|intervals|steps?|freq|frequency|every\w*|strategy|epochs?)"
# Each must match the whole of a name's end, from the start of one of its dotted parts.
_HARMLESS = (
    # Where results go, and what the run is called.
    r"o|out|outdir|output|outputs|save|saveto|save_to|logdir|dump|log|logs|workdir",
    rf"(\w+_)?(out|outputs?|save|saving|logs?|logging|dump|results?|work|cache|tmp|temp|tb|monitor|trace)[_.]{_PLACE}",
    r"default_(local|hdfs|root)_dir|overwrite_(output_dir|cache)|(rollout|validation)_data_dir|run\.dir|run_dir",
    r"(run|job|exp|experiment|project)[_.](name|id|tag|dir)|project|tags|notes|comment|description",
    # What is logged, evaluated or saved, and how often.
    rf"(log|logging|print|save|eval|evaluation|test|val|valid|checkpoint|ckpt)[_.]{_HOW_OFTEN}",
    # Not every `log_`, which also stands for a logarithm.
    r"log_(level|throughput|params_norm|num_zeros|memory|timers|progress|energy|straggler|val_generations|on_each)\w*",
    r"(logging|logger|loggers|report_to|verbose|verbosity|quiet|disable_tqdm|progress_bar|loglevel)([_.].*)?",
    r"plot_loss|steps_per_print|wall_clock_breakdown|timing_log_\w+|dump_state|save_(total_limit|only_model|safetensors)",
    r"no_save_(optim|rng)|async_save|max_\w*ckpt_to_keep|push_to_hub|hub_(model_id|strategy|private_repo)",
    r"(.*_)?(wandb|tensorboard|swanlab|mlflow|comet|profiler|profiling|nsys|one_logger)([_.].*)?",
    r"(use_|enable_)?profile([_.].*)?",
    # Where the processes run, and how they find each other.
    r"(\w+_)?(port|addr|address|hostname|hostfile|ip|timeout(_\w+)?)|(master_|server_)?host|rdzv_\w+|dist_url",
    r"(local|node|global|machine)_rank|(device|gpu|npu)_(ids?|index)|\w+_visible_devices|ray_\w+(\..*)?",
    r"max_restarts|tee|redirects|monitor_interval|(\w+_)?pin_memory",
    # What a library notes of itself.
    r"_name_or_path|_commit_hash|transformers_version|msprobe",
)
_NUMBERED = ("device", "gpu", "npu", "cuda")  # harmless if the value is a number, and not if it is a kind of device


def is_harmless(name: str, *values: object) -> bool:
    """Say whether a setting changes no number, such as an output folder, a port, or how often the loss is logged."""
    plain = plain_name(name)
    if plain.rpartition(".")[2] in _NUMBERED:
        return all(value is None or str(value).isdigit() for value in values)
    return _pattern().search(plain) is not None


@cache
def _pattern() -> re.Pattern[str]:
    return re.compile(rf"(^|\.)({'|'.join(_HARMLESS)})$")
