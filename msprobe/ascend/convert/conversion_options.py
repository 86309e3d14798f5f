"""What a conversion is asked for, and what came of it. Importing this does not import NumPy."""

from dataclasses import dataclass, field
from pathlib import Path

from msprobe.core.errors import UserError
from msprobe.formats.cann_codes import require_layout

FILE_TYPES = ("npy", "bin", "msnpy", "pt")


@dataclass(frozen=True, slots=True)
class ConversionOptions:
    file_type: str = "npy"
    layout: str | None = None  # None keeps the device's
    slot: str | None = None  # only this tensor, such as `output.0`
    shape: tuple[int, ...] | None = None  # in place of the header's logical shape
    scripts: Path | None = None

    def __post_init__(self) -> None:
        if self.file_type not in FILE_TYPES:
            raise UserError(f"the file type is {self.file_type!r}", remedy=f"choose among {', '.join(FILE_TYPES)}")
        if self.layout is not None:
            require_layout(self.layout)
        elif self.shape or self.scripts:
            raise UserError("a shape or a script needs a layout to convert to", remedy="add one, such as -f NCHW")


@dataclass(slots=True)
class ConversionResult:
    files: list[Path] = field(default_factory=list)
    failures: dict[Path, list[UserError]] = field(default_factory=dict)  # by dump; its other tensors were written
    remarks: list[str] = field(default_factory=list)
    long_names: dict[Path, str] = field(default_factory=dict)  # of the files whose names had to be shortened

    def add(self, other: "ConversionResult") -> None:
        self.files += other.files
        self.failures |= other.failures
        self.remarks += other.remarks
        self.long_names |= other.long_names
