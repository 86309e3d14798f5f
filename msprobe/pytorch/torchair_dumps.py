"""mindstudio-probe's functions for dumps of TorchAir graphs, which msprobe leaves out. Each says what to do instead."""

from typing import NoReturn

from msprobe.core.errors import UserError


def set_ge_dump_config(*args: object, **kwargs: object) -> NoReturn:
    raise UserError(
        "set_ge_dump_config is left out: msprobe cannot record inside a TorchAir graph",
        remedy="record with mindstudio-probe, in an environment of its own; compare -m offline_data reads GE dumps",
    )


def set_fx_dump_config(*args: object, **kwargs: object) -> NoReturn:
    raise UserError(
        "set_fx_dump_config is left out: msprobe cannot record inside a TorchAir graph",
        remedy="run with TORCHDYNAMO_DISABLE=1, and record the model with PrecisionDebugger",
    )
