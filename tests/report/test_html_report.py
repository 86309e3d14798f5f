"""The HTML report, as a reader sees it in a real browser."""

import json
import os
import shlex
import shutil
from functools import partial

import numpy as np
import pytest
from command import compare, run
from dump_builder import DumpBuilder, record_pair
from every_kind import (
    SCENES,
    SOURCE,
    X,
    cancelling_layers,
    one_wrong_epsilon,
    record_kind,
    record_update,
    unchecked_rows,
)
from small_runs import CULPRIT, record_root, two_sides

from msprobe.comparison.results import Kind
from msprobe.diagnosis.findings import ranking as findings
from msprobe.report.page import document
from msprobe.report.summary_text import ADVICE, EVIDENCE

if not os.environ.get("CI"):
    pytest.importorskip("selenium")

from selenium.webdriver import Keys

pytestmark = pytest.mark.slow

NAMES = ".lines .name"
CHART = ".plot canvas"


def test_a_profiles_page_draws_its_bars_to_scale_and_folds_long_tables(browser, tmp_path):
    events = [{"ph": "X", "cat": "kernel", "name": f"<k{n}>", "ts": 100 * n, "dur": n} for n in range(1, 31)]
    (tmp_path / "trace.json").write_text(json.dumps(events))
    run("profile", "summary", tmp_path / "trace.json", "-o", tmp_path)

    browser.open(next(tmp_path.glob("*.html")), scripts=False)

    bars = browser.all("#compute .series0")
    assert bars[15].size["width"] == pytest.approx(bars[0].size["width"] / 2, abs=1)
    assert browser.all("#compute td")[0].text == "<k30>" and not bars[29].is_displayed()
    browser.one(".more input").click()
    assert bars[29].is_displayed()


def report_of(ran):
    (path,) = ran.folder.glob("report_*.html")
    return path


def three_blocks(dump, is_target):
    """The first block is exact but for rounding, the second has a fault, and the third inherits it."""
    x, model = X, "Module.net.Net.forward.0"
    for number in range(3):
        block = f"Module.net.h.{number}.Block.forward.0"
        y = np.nextafter(np.tanh(x), np.float32(9)) if is_target else np.tanh(x)
        y = y * np.float32(1.01) if is_target and number == 1 else y
        dump.forward(f"Torch.tanh.{number}.forward", [x], [y], parent=block, line=f"x = squash{number}(x)")
        dump.forward(block, [x], [y], parent=model)
        x = y
    dump.forward(model, [X], [x])


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocks")
    return compare(folder, *record_pair(folder, three_blocks))


def test_the_page_alone_gives_the_verdict_and_the_evidence(browser, blocks, tmp_path):
    page = browser.open(shutil.copy(report_of(blocks), tmp_path / "moved.html"))

    (finding,) = blocks.summary["findings"]
    assert page.texts(".badge, h1") == ["error", "1 call differs by more than rounding explains"]
    assert page.texts(".finding .call, .finding .source") == ["Torch.tanh.1.forward", "x = squash1(x)"]
    assert page.texts(".chain .step") == ["net Net", "h.1 Block"]
    assert page.texts(".budget .figure") == [f"{finding[key]:.1e}" for key in ("error_in", "allowed", "error_out")]
    assert f"{finding['inherited_rows']} later rows inherited it" in page.one(".explanation").text
    assert report_of(blocks).name in blocks.summary["files"]


@pytest.mark.parametrize("kind", SCENES)
def test_each_kind_is_told_as_on_the_terminal(browser, tmp_path, kind):
    ran = compare(tmp_path, *record_kind(tmp_path, kind))

    page = browser.open(report_of(ran))

    finding = ran.summary["findings"][0]
    assert page.texts(".finding[open] :is(.kind, .message, .source)") == [kind, finding["message"], SOURCE]
    assert ADVICE[kind].lower() in page.one(".explanation").text.lower()
    assert page.texts(".line.selected .name") == [finding["row"]]
    assert page.painted(CHART, "error")


def test_the_rows_are_those_of_the_table(browser, blocks):
    page = browser.open(report_of(blocks))

    rows = blocks.rows.values()
    assert page.texts(NAMES) == [row["NPU Name"] for row in rows]
    assert [mark.get_attribute("title") for mark in page.all(".lines .mark")] == [row["Verdict"] for row in rows]
    assert page.texts(".lines .reason") == [row["Reason"] or "" for row in rows]
    errors = [float(text) for text in page.texts(".lines .figure:not(.quiet)")]
    assert errors == pytest.approx([row["RelativeL2"] for row in rows], rel=0.05)


def test_rows_can_be_searched_filtered_sorted_and_stepped_through(browser, blocks):
    page = browser.open(report_of(blocks))

    page.click(".filters button", "Origins")
    assert page.texts(NAMES) == ["Torch.tanh.1.forward.output.0"]
    page.click(".filters button", "All")
    page.one(".rows input").send_keys("SQUASH0")
    assert page.texts(NAMES) == ["Torch.tanh.0.forward.input.0", "Torch.tanh.0.forward.output.0"]
    page.click(".titles button")
    assert page.texts(NAMES) == ["Torch.tanh.0.forward.output.0", "Torch.tanh.0.forward.input.0"]
    page.one(".rows .scroller").send_keys(Keys.DOWN)
    assert "Torch.tanh.0.forward.input.0" in page.one(".detail").text
    page.one(".rows input").send_keys(" nowhere")
    assert page.texts(".lines") == ["No row matches."]


def test_the_details_follow_a_search(browser, blocks):
    page = browser.open(report_of(blocks))

    page.one(".rows input").send_keys("squash2")
    assert page.texts(".line.selected .name") == page.texts(".detail code")[:1] == ["Torch.tanh.2.forward.input.0"]
    page.one(".rows input").send_keys(" nowhere")
    assert page.texts(".detail") == [""]


def test_a_search_for_a_module_finds_the_calls_inside_it(browser, blocks):
    page = browser.open(report_of(blocks))

    page.one(".rows input").send_keys("h.2.Block")
    assert page.texts(NAMES) == [name for name in blocks.rows if ".2." in name]
    page.one(".rows input").send_keys(Keys.CONTROL, "a", Keys.NULL, "Net.forward.0")
    assert page.texts(NAMES) == list(blocks.rows)


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    return compare(folder, *record_pair(folder, cancelling_layers))


def test_rows_can_be_filtered_by_verdict(browser, layers):
    page = browser.open(report_of(layers))

    for verdict in ("error", "warning", "pass"):
        page.click(".filters button", verdict.capitalize())
        names = [name for name, row in layers.rows.items() if row["Verdict"] == verdict]
        assert names and page.texts(NAMES) == names
        assert page.texts(".detail code")[0] in names


def test_a_row_that_passes_far_off_says_why_and_is_no_modules_figure(browser, layers):
    page = browser.open(report_of(layers))

    assert page.texts(".tree .figure") == ["0*", "1.0e-02"]  # the second layer fails, and has such a row too
    assert "far off" in page.one(".chart .legend").text and "far off" in page.one(".tree > .hint").text
    page.click(".titles button")
    assert page.texts(".line.selected :is(.mark, .figure:not(.quiet))") == ["✓", "1.0e+00"]
    assert "pass: within rounding: the values are near zero" in page.one(".detail").text


@pytest.mark.parametrize("width", [380, 1280])
def test_a_shortened_name_keeps_its_layer_number(browser, layers, width):
    page = browser.open(report_of(layers), width=width)

    for view in (".tree", ".lines"):
        name = next(name for name in page.all(f"{view} .name") if "layers.17" in name.get_attribute("textContent"))
        parts = page.evaluate("[...arguments[0].children]", name)
        is_whole = page.evaluate("arguments[0].map((part) => part.scrollWidth <= part.clientWidth)", parts)
        number = next(part for part in parts if part.text == "layers.17")
        assert is_whole[parts.index(number)] and not all(is_whole)
        assert number.rect["x"] + number.rect["width"] <= name.rect["x"] + name.rect["width"]


def test_the_copied_repro_command_names_the_dump_from_any_folder(browser, tmp_path, monkeypatch):
    target, _ = two_sides(tmp_path / "two  words", factor=20)
    monkeypatch.chdir(target.parent)
    page = browser.open(report_of(compare(tmp_path, "target", "bench")))

    page.click("button.copy")
    assert page.texts("button.copy") == ["Copied"]
    page.one(".rows input").send_keys(Keys.CONTROL, "v")

    pasted = shlex.split(page.one(".rows input").get_attribute("value"))
    assert pasted == ["msprobe", "repro", str(target / "dump.json"), CULPRIT, "-o", "repro"]


def test_a_long_list_says_how_many_more_there_are_and_unfolds_to_its_end(browser, tmp_path):
    ran = compare(tmp_path, *record_pair(tmp_path, unchecked_rows(604), "statistics"), form="-tp")
    page = browser.open(report_of(ran))

    page.click("#remarks .more", "Show 500 of 600 more")
    page.click("#remarks .more", "Show 100 more")

    assert page.texts("#remarks dd:first-of-type p") == ran.summary["unchecked"]
    assert not page.one("#remarks .more").is_displayed()


def test_a_finding_leads_to_the_rows_that_inherited_from_it(browser, blocks):
    page = browser.open(report_of(blocks))

    page.click(".finding button", "Show the rows")

    assert page.texts(NAMES) == [name for name, row in blocks.rows.items() if row["Origin"]]


def test_the_tree_opens_to_the_fault_and_narrows_the_rows(browser, blocks):
    page = browser.open(report_of(blocks))

    assert page.texts(".tree .name") == ["net Net", "h.0 Block", "h.1 Block", "h.2 Block"]
    marks = [mark.get_attribute("title") for mark in page.all(".tree :is(.mark, .number)")]
    assert marks == ["error", "pass", "finding 1", "error"]
    assert page.texts(".tree .origin .name") == ["h.1 Block"]
    page.click(".tree .label", "h.2")
    assert page.texts(NAMES) == [name for name in blocks.rows if ".2." in name]
    page.click(".chip")
    assert page.texts(NAMES) == list(blocks.rows)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_chart_puts_the_fault_above_the_band_and_rounding_inside_it(browser, blocks, scheme):
    page = browser.open(report_of(blocks), scheme=scheme)

    band, passed, fault, inherited = (page.painted(CHART, name) for name in ("band", "point", "error", "inherited"))
    assert fault[3] < band[1] < passed[1]
    assert passed[2] < fault[0] < fault[2] < inherited[0]


def test_the_band_keeps_its_height_where_every_error_is_far_above_it(browser, tmp_path):
    page = browser.open(report_of(compare(tmp_path, *record_kind(tmp_path, Kind.SCALE))))

    assert page.painted(CHART, "error")[3] < 0.25  # of seven decades; the errors alone span two


def test_a_point_leads_to_its_row_and_dragging_zooms(browser, tmp_path):
    def chain(dump, is_target):
        for number in range(100):
            dump.forward(
                f"Torch.neg.{number}.forward", [X + number], [-(X + number) * (1 + (is_target and number == 70))]
            )

    page = browser.open(report_of(compare(tmp_path, *record_pair(tmp_path, chain))), height=500)
    page.one(".rows input").send_keys("neg.3.")
    left, top, right, bottom = page.painted(CHART, "error")

    page.point_at(CHART, (left + right) / 2, (top + bottom) / 2).perform()
    assert page.texts(".tip :is(.number, code)") == ["1", "Torch.neg.70.forward.output.0"]
    assert not page.is_in_view(".line.selected")
    page.point_at(CHART, (left + right) / 2, (top + bottom) / 2).click().perform()
    assert page.settled().texts(".line.selected .name") == ["Torch.neg.70.forward.output.0"]
    assert page.is_in_view(".line.selected")
    page.point_at(CHART, 0.1, 0.5).click_and_hold().move_by_offset(300, 0).release().perform()
    assert page.painted(CHART, "error") is None
    page.click(".chart button", "Zoom out")
    assert page.painted(CHART, "error") == [left, top, right, bottom]


def test_the_map_shows_where_in_the_tensor_the_error_lies(browser, tmp_path):
    x = np.ones((2, 4, 16, 1), np.float32)
    corrupted = x.copy()
    corrupted[1, :2, 12:] = 4
    sides = record_pair(tmp_path, lambda dump, bad: dump.forward("Torch.abs.0.forward", [x], [corrupted if bad else x]))

    page = browser.open(report_of(compare(tmp_path, *sides)))

    assert page.painted(".map canvas", "error") == pytest.approx([0.75, 0.5, 1, 0.75], abs=0.02)
    page.point_at(".map canvas", 13.5 / 16, 5.5 / 8).perform()
    assert page.one(".readout").text.startswith("[1, 1, 13, 0]: 3.0e+00")


@pytest.mark.parametrize("mode", ["tensor", "statistics", "md5"])
def test_a_run_without_any_error_says_so(browser, tmp_path, mode):
    page = browser.open(report_of(compare(tmp_path, *two_sides(tmp_path, mode))))

    assert page.texts(".badge, .finding") == ["pass"]
    assert len(page.texts(NAMES)) == 7
    assert page.texts(".plot .notice") == ["No difference in any call"]
    assert page.painted(CHART, "point")[1] > 0.8
    assert not {"NaN", "undefined", "null", "Infinity"} & set(page.one("main").text.split())


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("</script><script>document.title='owned'</script>", None),
        ("<img src=x onerror=\"document.title='owned'\"></pre><!--<script>", None),
        ("${run} $script &amp; `'\\ __proto__ 精度", None),
        ("a\x00b\nc\u202ed\udc80", r"a\x00b\x0ac\u202ed\udc80"),
        ("W" * 3000, None),
    ],
    ids=["script", "markup", "templates", "controls", "long"],
)
def test_names_stay_text_and_stay_inside_a_narrow_page(browser, tmp_path, name, shown):
    def record(dump, is_target):
        module = f"Module.{name}.Block.forward.0"
        dump.forward(f"Torch.{name}.0.forward", [X, name], [X * (1 + is_target)], parent=module, line=name)
        dump.forward(f"Torch.{name}_{is_target}.0.forward", [X[0] * is_target], [])

    path = report_of(compare(tmp_path, *record_pair(tmp_path / "<b>&", record, "statistics")))
    page, shown = browser.open(path, width=380), shown or name

    assert page.texts(".finding .call, .finding .source") == [f"Torch.{shown}.0.forward", shown]
    assert page.texts(NAMES)[0] == f"Torch.{shown}.0.forward.input.0"
    assert page.texts(".tree .name") == [f"{shown} Block"]
    assert "<b>&" in page.one("footer").text
    assert (page.all("img, b"), len(page.all("script"))) == ([], 3)
    assert page.driver.title.startswith("msprobe")
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert browser.open(path, scripts=False).all("img, b") == []


def test_modules_that_enclose_each_other_do_not_hang_the_page(browser, tmp_path):
    def record(dump, is_target):
        for own, outer in ("ab", "ba", "cc"):
            dump.forward(f"Module.{own}.M.forward.0", [X], [X], parent=f"Module.{outer}.M.forward.0")

    page = browser.open(report_of(compare(tmp_path, *record_pair(tmp_path, record))))

    assert sorted(title.get_attribute("title") for title in page.all(".tree .label")) == [
        f"Module.{m}.M" for m in "abc"
    ]


def test_without_scripts_the_page_still_shows_the_findings(browser, blocks):
    text = browser.open(report_of(blocks), scripts=False).one("main").text

    assert "Torch.tanh.1.forward" in text
    assert "x = squash1(x)" in text


def test_100_000_rows_are_all_within_reach_of_a_few_elements(browser, tmp_path):
    dump = DumpBuilder(tmp_path / "dump", "statistics")
    for number in range(10_000):
        dump.forward(f"Torch.add.{number}.forward", range(9), [number])
    page = browser.open(report_of(compare(tmp_path, dump.save(), dump.folder / "dump.json", form="-tp")))

    assert page.texts(".count") == ["100,000 rows"]
    page.evaluate("arguments[0].scrollTop = 1e9", page.one(".rows .scroller"))
    assert page.settled().texts(NAMES)[-1] == "Torch.add.9999.forward.output.0"
    assert page.evaluate("document.querySelectorAll('*').length") < 800
    page.one(".rows input").send_keys("add.7654. output")
    assert page.texts(NAMES) == ["Torch.add.7654.forward.output.0"]


PLACES = "step0/rank0 step0/rank1 step0/rank2 step1/rank0 step1/rank1 step1/rank2"


def test_all_steps_and_ranks_share_one_page_that_opens_at_the_fault(browser, tmp_path):
    target = record_root(tmp_path / "target", PLACES, faulty=["step1/rank1"])
    bench = record_root(tmp_path / "bench", PLACES.removesuffix(" step1/rank2"))

    page = browser.open(report_of(compare(tmp_path, target, bench)))

    assert [tile.get_attribute("class") for tile in page.all("button.tile")][3:] == [
        "tile pass",
        "tile error origin",
        "tile error",
    ]
    assert page.texts(".place strong, .line.selected .name") == ["step1/rank1", f"{CULPRIT}.output.0"]
    assert "rank2" in page.one("#remarks").text
    page.click("button.tile", "0")
    assert page.texts(".place strong, .lines .mark.error") == ["step0/rank0"]
    page.click("button.tile.error:not(.origin)")
    assert page.texts("#explorer .notice") == ["There are no rows to show."]


def test_ranks_with_one_outcome_share_a_line_and_the_odd_one_is_bold(browser, tmp_path):
    places = " ".join(f"step0/rank{rank}" for rank in range(5))
    target = record_root(tmp_path / "target", places, faulty=["step0/rank3"])

    page = browser.open(report_of(compare(tmp_path, target, record_root(tmp_path / "bench", places))))

    odd, others = page.texts(".rank-group")
    assert "rank 3" in odd and CULPRIT in odd and "ranks 0-2, 4: pass" in others
    assert page.texts(".rank-group strong") == [odd.strip()]


def test_a_finding_has_one_number_on_every_rank_and_step(browser, tmp_path, monkeypatch):
    def record(dump, is_target, wrong):
        for name in ("sin", "cos"):
            x = X + len(dump.records)
            dump.forward(f"Torch.{name}.0.forward", [x], [getattr(np, name)(x) * (1 + (is_target and name == wrong))])

    monkeypatch.setattr(findings, "MAX_REPEATS", 1)
    places = {"step0/rank0": "cos", "step0/rank1": "sin", "step0/rank2": "sin", "step0/rank3": "cos"}
    for place, wrong in {**places, "step1/rank0": "cos"}.items():
        sides = record_pair(tmp_path, partial(record, wrong=wrong), inner=place)
    ran = compare(tmp_path, *sides)
    page = browser.open(report_of(ran))

    numbers = {(found["call"], found["number"]) for found in ran.summary["findings"]}
    assert numbers == {("Torch.cos.0.forward", 1), ("Torch.sin.0.forward", 2)}  # only `cos` reaches the last result
    assert page.texts("h1, .finding summary :is(.number, .quiet)") == [
        "2 calls differ by more than rounding explains",
        *("1", "step 0, ranks 0, 3; step 1, rank 0"),
        *("2", "step 0, ranks 1-2"),
    ]
    assert len(page.all("button.tile.origin")) == 5
    for place, number in (("step0/rank2", "2"), ("step0/rank3", "1"), ("step1/rank0", "1")):
        page.click(f"button.tile[title^='{place}']")
        page.click(".filters button", "Origins")
        left, top, right, bottom = page.painted(CHART, "error")
        page.point_at(CHART, (left + right) / 2, (top + bottom) / 2).perform()
        assert page.texts(":is(.tip, .tree, .detail) .number") == [number] * 3


@pytest.mark.parametrize(("limit", "value", "kept"), [("MAX_TABLES", 2, 2), ("MAX_ROWS", 21, 3), ("MAX_ROWS", 1, 1)])
def test_past_its_limit_the_page_keeps_the_fault_and_says_what_it_left_out(
    browser, tmp_path, monkeypatch, limit, value, kept
):
    monkeypatch.setattr(document, limit, value)
    target = record_root(tmp_path / "target", PLACES, faulty=["step1/rank2"])

    page = browser.open(report_of(compare(tmp_path, target, record_root(tmp_path / "bench", PLACES))))

    assert f"leaves out the rows of {6 - kept} of 6 tables" in page.one("#remarks").text
    assert page.texts(".place strong, .line.selected .name") == ["step1/rank2", f"{CULPRIT}.output.0"]
    page.click("button.tile.left-out", "1")
    assert "They are in compare_result_step" in page.one("#explorer .notice").text


def test_the_page_opens_with_the_effect_and_gives_each_findings_evidence(browser, blocks):
    page = browser.open(report_of(blocks))

    (effect,), (finding,) = blocks.summary["effects"], blocks.summary["findings"]
    assert page.texts("h1 + .effect") == [f"T{effect[1:]}"] and page.is_in_view(".effect")
    assert (
        page.texts(".finding .basis")[0].lower() == f"{EVIDENCE[finding['evidence']]} (rule {finding['rule']}).".lower()
    )


def test_repeats_are_listed_and_their_rows_belong_to_the_one_finding(browser, tmp_path):
    page = browser.open(report_of(compare(tmp_path, *record_pair(tmp_path, one_wrong_epsilon))))

    assert page.texts(".finding > summary .quiet") == ["and 4 later calls"]
    page.click(".repeats .more")
    assert page.texts(".repeats code") == [f"Torch.add.{layer}.forward" for layer in range(1, 5)]

    page.click(".finding button", "Show the rows")
    page.click(NAMES, "Torch.add.4.forward.input.1")
    assert len(page.texts(NAMES)) == 14 and page.texts(".detail .number") == ["1"]


def test_an_update_is_a_finding_although_no_table_has_its_call(browser, tmp_path):
    page = browser.open(report_of(compare(tmp_path, *record_update(tmp_path))))

    assert page.texts(".finding .call, .finding .kind") == ["Optimizer.step", Kind.UPDATE]
    page.click(".finding button", "Show the rows of step1")
    assert page.texts(".selected .name") == ["Module.first.Linear.forward.0.parameters.weight"]
    assert "1 Optimizer.step" in page.texts(".detail dd")
