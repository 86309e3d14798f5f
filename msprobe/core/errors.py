"""The exceptions that msprobe raises on purpose."""


class MsprobeError(Exception):
    """Base of every error that is shown without a traceback."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n  try: {self.remedy}"


class UserError(MsprobeError):
    """Input or usage that the user can fix."""


class ToolError(MsprobeError):
    """The input may be fine, but msprobe could not do its work: a full disk, a worker that does not start."""


class TensorFileError(UserError):
    """One tensor file cannot be read."""

    def __init__(self, cause: str, remedy: str = "copy the file again, or record the dump again") -> None:
        super().__init__(cause, remedy)
