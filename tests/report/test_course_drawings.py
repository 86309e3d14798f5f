"""The drawings of monitored runs, in a real browser, and their numbers in the summary file."""

import json
import math

import pytest

from msprobe.comparison.plan.dump_pairs import Place
from msprobe.comparison.results import Course, Summary, Table
from msprobe.core.files.output import ResultFolder
from msprobe.dump.model import Mode
from msprobe.report.page.document import Page
from msprobe.report.summary_json import write_summary

pytestmark = pytest.mark.slow

LOSS, CURVES, LAYERS = (f".course figure:nth-of-type({number}) canvas" for number in (1, 2, 3))
MARKUP = "<img src=x onerror=alert(1)>"
# Ten columns of ten steps. From step 150 on the target has no loss, and the last layer is far off.
COURSE = Course(
    steps=list(range(100, 201, 10)),
    losses={"target": [2.5] * 5 + [math.nan] * 5, "bench": [2.0] * 10},
    curves={"outputs": [0.0] * 5 + [1e-3] * 4 + [math.inf], MARKUP: [1e-7] * 10},
    layers={MARKUP: [1e-7] * 10, "0": [1e-7] * 5 + [1.0] * 5},
)


def page_of(folder, course):
    page = Page()
    page.add_table(Table(Place(None, None), None, None, Mode.STATISTICS), "")
    page.write(folder / "page.html", Summary(course=course))
    return folder / "page.html"


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_line_ends_where_its_values_do_and_the_map_shares_its_axis(browser, tmp_path, scheme):
    page = browser.open(page_of(tmp_path, COURSE), scheme=scheme)

    target, bench, far_off = page.painted(LOSS, "point"), page.painted(LOSS, "second"), page.painted(LAYERS, "error")
    column = (bench[2] - bench[0]) / 9
    assert target[3] < bench[1] and target[2] == pytest.approx(bench[0] + 4 * column, abs=0.01)
    assert far_off[:2] == pytest.approx([bench[0] + 4.5 * column, 0.5], abs=0.01)


def test_pointing_reads_out_a_column_and_names_stay_text(browser, tmp_path):
    page = browser.open(page_of(tmp_path, COURSE))

    readouts = []
    for canvas in (LOSS, CURVES, LAYERS):
        page.point_at(canvas, 0.97, 0.25).perform()
        readouts.append(page.texts(".course .tip > *"))

    assert [lines[0] for lines in readouts] == ["steps 190 to 199"] * 3
    assert [lines[1:] for lines in readouts] == [
        ["target no value", "bench 2"],
        ["outputs ∞", f"{MARKUP} 1.0e-07"],
        [f"{MARKUP} 1.0e-07"],
    ]
    assert not page.all("img")


@pytest.mark.parametrize("value", [0.0, -3.0, 1e38, math.nan, math.inf])
def test_one_step_of_any_value_can_be_drawn(browser, tmp_path, value):
    course = Course([7, 8], {"target": [value]}, {"gradients": [abs(value)]}, {"a": [abs(value)]}, "norm")

    page = browser.open(page_of(tmp_path, course), width=400)

    assert len(page.all(".course figure")) == 3
    assert bool(page.painted(LOSS, "point")) != math.isnan(value)


def test_a_page_without_a_course_has_no_such_card(browser, tmp_path):
    assert not browser.open(page_of(tmp_path, None)).all(".course")


def test_the_summary_file_has_null_for_what_is_not_finite(tmp_path):
    with ResultFolder(tmp_path) as folder:
        write_summary(folder, Summary(course=COURSE))

    course = json.loads(next(tmp_path.glob("summary_*.json")).read_text())["course"]
    assert course["steps"] == COURSE.steps and course["measure"] == "distance"
    assert course["losses"]["target"][4:6] == [2.5, None] and course["curves"]["outputs"][-2:] == [1e-3, None]
