"""One line of a CSV file or of a sheet, before anything is known of its columns."""

import re
from typing import NamedTuple

MAX_TITLE_LINES = 100  # the header is looked for in this many
SUM_LABEL = re.compile(r"(grand |sub)?(total|sum)s?:?|合计|总计", re.IGNORECASE)  # of a row that a user added


class Line(NamedTuple):
    number: int  # in the file; the last, for a row whose cells hold line breaks
    cells: list[str]
    has_end: bool = True  # false for a file's last line without a line end, which may have been cut off
    fault: str = ""  # why it could not be split into cells
