from typing import Any

from msprobe.dump.model import Call, Value
from msprobe.dump.read.records import Shortcut

def add_sections(shortcut: Shortcut, call: Call, name: str, values: list[Value], record: dict[str, Any], /) -> None: ...
