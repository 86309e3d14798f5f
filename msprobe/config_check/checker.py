"""`ConfigChecker`, which packs a run's set-up from inside its script. A framework is imported only when it is named."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from msprobe.capture.log_setup import show_messages
from msprobe.config_check.compare_packs import compare_packs
from msprobe.config_check.write_pack import SharedPack, require_zip_name, static_members, write_pack
from msprobe.core.errors import UserError
from msprobe.core.files.reading import PathLike, user_path

if TYPE_CHECKING:
    from msprobe.config_check.random_counts import RandomCounts

log = logging.getLogger("msprobe")


class ConfigChecker:
    """Packs the set-up at once, and adds the inputs and the weights before each forward call of `model`.

    `shell_path` lists launch scripts and YAML files. Of a list of models, the first is watched.
    """

    _draws: ClassVar["RandomCounts | None"] = None

    def __init__(
        self,
        model: Any = None,
        shell_path: Sequence[PathLike] | PathLike | None = None,
        output_zip_path: PathLike = "./config_check_pack.zip",
        fmk: str = "pytorch",
    ) -> None:
        show_messages()
        given = [shell_path] if isinstance(shell_path, str | os.PathLike) else shell_path or []
        files, path = [user_path(file) for file in given], user_path(output_zip_path).absolute()
        require_zip_name(path)
        if _is_pytorch(fmk):
            models = list(model) if isinstance(model, list | tuple) else [] if model is None else [model]
            self._pack_pytorch(models, files, path)
            return
        from msprobe.mindspore.host_copies import current_rank

        log.warning("for MindSpore, ConfigChecker packs the settings, but no weights, inputs or random calls")
        if not current_rank():
            write_pack(path, files)

    @classmethod
    def apply_patches(cls, fmk: str = "pytorch") -> None:
        """From here to the model's first forward call, count the random calls and note the seeds."""
        if _is_pytorch(fmk):
            from msprobe.config_check.random_counts import RandomCounts

            if ConfigChecker._draws:
                ConfigChecker._draws.finish()
            ConfigChecker._draws = RandomCounts()

    @staticmethod
    def compare(bench_zip_path: PathLike, cmp_zip_path: PathLike, output_path: PathLike) -> None:
        """Compare two packs into `result.xlsx` in the folder `output_path`."""
        compare_packs(user_path(cmp_zip_path), user_path(bench_zip_path), user_path(output_path))

    def _pack_pytorch(self, models: list[Any], files: list[Path], path: Path) -> None:
        from torch import nn

        from msprobe.config_check.model_watcher import process_members, watch_model
        from msprobe.pytorch.host_copies import current_rank

        if not all(isinstance(model, nn.Module) for model in models):
            raise UserError(f"the model is a {type(models[0]).__name__}", remedy="give an nn.Module, or a list of them")
        rank = current_rank() or 0
        members = {} if rank else static_members(files) | process_members(models, self._draws)
        pack = SharedPack(path, rank)
        pack.add(members)
        if models:
            watch_model(models[0], pack, rank, self._draws)


def _is_pytorch(framework: str) -> bool:
    if framework not in ("pytorch", "mindspore"):
        raise UserError(f"fmk is {framework!r}", remedy='give "pytorch" or "mindspore"')
    return framework == "pytorch"
