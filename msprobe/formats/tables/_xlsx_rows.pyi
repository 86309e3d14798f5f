from msprobe.formats.tables.cell_types import CellRow
from msprobe.formats.tables.xlsx_rows import Style

def rows_in_c(rows: tuple[tuple[int, CellRow], ...], first: int, styles: tuple[Style, ...], /) -> bytes: ...
