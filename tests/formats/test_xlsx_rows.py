"""The C code that writes a sheet's rows, against the Python code that it stands in for."""

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msprobe.comparison.results import Verdict
from msprobe.formats.tables.cell_types import Flag, Span
from msprobe.formats.tables.xlsx_rows import make_style, rows_in_python
from msprobe.formats.tables.xlsx_writer import Look, Workbook

CELLS = st.one_of(
    st.floats(allow_nan=False, allow_infinity=False),
    st.integers(),
    st.text(max_size=2),
    st.sampled_from([0, 0.0, -0.0, 1, 1.0, "pass", *Verdict, *Flag]),
)
SPANS = st.lists(CELLS, max_size=4).map(lambda cells: Span(*cells))
ROWS = st.lists(st.tuples(st.sampled_from(Look), st.lists(CELLS | SPANS, max_size=5).map(tuple)), max_size=5)


def written_by(write, rows):
    strings = {}
    return write(tuple(rows), 7, tuple(make_style(look, strings) for look in Look)), strings


@given(ROWS)
@settings(max_examples=30, deadline=None)
def test_c_and_python_write_the_same_bytes(rows):
    compiled = pytest.importorskip("msprobe.formats.tables._xlsx_rows")

    assert written_by(compiled.rows_in_c, rows * 2) == written_by(rows_in_python, rows * 2)


def test_numbers_come_back_to_the_last_bit(tmp_path):
    numbers = (1e-5, 1.5e-7, 0.1 + 0.2, 5e-324, 1e16, -1.7976931348623157e308, 100.0, 2**53)
    with Workbook(tmp_path / "numbers.xlsx") as workbook:
        workbook.add_text([(Look.PLAIN, numbers), (Look.RED, (Span(*numbers),))], [10], "Numbers")

    assert list(openpyxl.load_workbook(tmp_path / "numbers.xlsx").active.values) == [numbers, numbers]
