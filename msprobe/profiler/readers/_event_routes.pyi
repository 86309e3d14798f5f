from collections.abc import Callable

from msprobe.profiler.readers.event_fields import Arguments, Event
from msprobe.profiler.readers.event_routes import Reader, Route

def add_in_c(
    events: list[Event],
    find: Callable[[Event], Route],
    recent: list[object],
    event_type: type[Event],
    arguments_type: type[Arguments],
    readers: tuple[Reader, ...],
    odd_value_errors: tuple[type[Exception], ...],
    /,
) -> list[int]: ...
