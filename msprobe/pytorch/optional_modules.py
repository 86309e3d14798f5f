"""Importing the libraries of an NPU, which most machines lack."""

import importlib
import logging
from types import ModuleType


def import_if_installed(name: str) -> ModuleType | None:
    """Import a module, or return None. One that is installed and fails to load gives a warning."""
    try:
        return importlib.import_module(name)
    except Exception as error:  # torch_npu raises without CANN's libraries, and beside another accelerator
        if not (isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")):
            logging.getLogger("msprobe").warning("%s is installed, but cannot be imported: %s", name, error)
        return None
