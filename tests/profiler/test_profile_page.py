"""The pages of `msprobe profile` in a browser, and their tables on the terminal."""

import re

import pytest
from command import run
from profiles import save, task_table

LENGTHS = {"MatMul": 12_000_000, "Gelu": 45_000, "Add": 700, "Cast": 2}


def table(path, spacing=20_000_000):
    return save(path, task_table([(1, name, 2, spacing * n, LENGTHS[name]) for n, name in enumerate(LENGTHS)]))


@pytest.mark.slow
def test_a_column_has_one_unit_in_which_its_shortest_time_still_shows(browser, tmp_path):
    ran = run("profile", "summary", table(tmp_path / "a.csv"), "-o", tmp_path)

    browser.open(next(tmp_path.glob("*.html")), scripts=False)

    totals = ["12,000.000 ms", "45.000 ms", "0.700 ms", "0.002 ms"]
    assert [cell.text for cell in browser.all("#compute td:nth-child(3)")] == totals
    assert re.findall(r"^  \w+ +1 +(\S+ \w+)", ran.stdout, re.MULTILINE) == totals


@pytest.mark.slow
def test_a_diff_with_a_longer_elapsed_time_is_not_green_and_its_long_paths_fit(browser, tmp_path):
    target, bench = table(tmp_path / ("n" * 150) / "new.csv", 100_000_000), table(tmp_path / "old.csv")
    run("profile", "diff", target, bench, "-o", tmp_path)

    browser.open(next(tmp_path.glob("*.html")), width=700, scripts=False)

    assert re.search(r"new\.csv against .*old\.csv: .*elapsed \+400\.0%", browser.one("h1").text)
    assert browser.all(".badge.warning") and browser.evaluate("document.documentElement.scrollWidth") <= 700
    assert {cell.text.split()[1] for cell in browser.all("#operators td:nth-child(-n+4).amount")} == {"ms"}
