"""Loading the scripts in a folder that the user named for that purpose. No other file of a user's is ever run."""

import importlib.util
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from msprobe.core.errors import UserError


def find_scripts(folder: Path, prefix: str) -> dict[str, str]:
    """Return the paths of the scripts whose names start with `prefix`, by the rest of their names."""
    paths = [path for suffix in ("pyc", "py") for path in sorted(folder.glob(f"{prefix}*.{suffix}"))]
    return {path.stem.removeprefix(prefix): str(path.absolute()) for path in paths}


@cache
def load_function(path: str, name: str) -> Callable[..., Any]:
    specification = importlib.util.spec_from_file_location(Path(path).stem, path)
    assert specification and specification.loader
    module = importlib.util.module_from_spec(specification)
    try:
        specification.loader.exec_module(module)
        function: Callable[..., Any] = getattr(module, name)
    except (Exception, SystemExit) as error:
        raise UserError(f"cannot load {name}() from {path}: {error!r}", remedy="correct the script") from None
    return function
