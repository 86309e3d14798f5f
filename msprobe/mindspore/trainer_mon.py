"""`TrainerMon` for MindSpore, which msprobe leaves out."""

from typing import Any

from msprobe.core.errors import UserError


class TrainerMon:
    """Refuses to start, and says what to do instead."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        from msprobe.config.monitors.validation import NO_MINDSPORE

        raise UserError(*NO_MINDSPORE)
