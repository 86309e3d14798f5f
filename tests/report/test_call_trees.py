"""The call trees of the HTML report, as a reader sees them in a real browser."""

import os

import numpy as np
import pytest
from command import compare, run
from dump_builder import DumpBuilder, record_pair

from msprobe.comparison.request import Request
from msprobe.dump.model import BareValue
from msprobe.pipeline.job import run_job
from msprobe.report.page import document
from msprobe.report.result_names import Output

if not os.environ.get("CI"):
    pytest.importorskip("selenium")

from selenium.webdriver import Keys

pytestmark = pytest.mark.slow

X = np.linspace(0.5, 2, 12, dtype=np.float32)
NET = "Module.net.Net.forward.0"
TARGET, BENCH = ".nodes .target .name", ".nodes .bench .name"
CHOSEN = ".node[aria-selected=true] .target .name"
TREE, SEARCH, PATH = ".call-trees .scroller", ".call-trees input", ".path-step button"


def block(number):
    return f"Module.net.h.{number}.Block.forward.0"


def three_blocks(dump, is_target, factor=1.01):
    """The second block's `tanh` has a fault. Each block also adds a constant that it makes itself."""
    x = X
    for number in range(3):
        y, bias = np.tanh(x) * np.float32(factor if is_target and number == 1 else 1), np.full(12, number + 3, "f4")
        dump.forward(f"Torch.tanh.{number}.forward", [x], [y], parent=block(number), line=f"y = squash{number}(x)")
        dump.forward(f"Torch.full.{number}.forward", [number + 3], [bias], parent=block(number))
        dump.forward(f"Torch.add.{number}.forward", [bias, y], [y + bias], parent=block(number))
        dump.forward(block(number), [x], [x := y + bias], parent=NET)
    dump.forward(NET, [X], [x])


def visualize(folder, *options):
    ran = run("graph_visualize", *options, "-o", folder / "out")
    (path,) = (folder / "out").glob("*.html")
    assert ran.status == 0, ran
    return path


def lines(page):
    """Each line as the target's and the bench's text."""
    return list(zip(page.texts(".nodes .target"), page.texts(".nodes .bench"), strict=True))


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocks")
    return next(compare(folder, *record_pair(folder, three_blocks, "statistics")).folder.glob("*.html"))


def test_both_trees_open_at_the_finding_and_stay_in_step(browser, blocks):
    page = browser.open(blocks)

    inner = ["Torch.tanh.1.forward", "Torch.full.1.forward", "Torch.add.1.forward"]
    h0, h1, h2 = (f"h.{number} Block forward.0" for number in range(3))
    assert page.texts(TARGET) == page.texts(BENCH) == ["net Net forward.0", h0, h1, *inner, h2]
    assert page.texts(".node.error.strong .target .name") == ["net Net forward.0", h1, inner[0]]
    assert page.texts(".node.error:not(.strong) .target .name") == [inner[2], h2]
    assert page.texts(f"{CHOSEN}, .node .number") == [inner[0], "1"]
    page.all(".nodes .bench .twist")[2].click()
    assert page.texts(TARGET) == page.texts(BENCH) == ["net Net forward.0", h0, h1, h2]


def test_the_keyboard_moves_opens_searches_and_shows_each_nodes_rows(browser, blocks):
    page = browser.open(blocks)

    page.one(TREE).send_keys(Keys.LEFT, Keys.LEFT, Keys.UP, Keys.RIGHT, Keys.RIGHT)
    assert page.texts(CHOSEN) == ["Torch.tanh.0.forward"] and "Torch.tanh.1.forward" not in page.texts(TARGET)
    assert page.texts(".call-detail :is(.source, .value-name > code)") == ["y = squash0(x)", "input.0", "output.0"]
    assert page.one(TREE).get_attribute("aria-activedescendant") == page.one("[aria-selected=true]").get_attribute("id")
    page.one(SEARCH).send_keys("SQUASH")
    page.one(SEARCH).send_keys(Keys.ENTER, Keys.ENTER)
    assert page.texts(f".found, {CHOSEN}") == ["3 of 3", "Torch.tanh.2.forward"]
    page.one(SEARCH).send_keys(Keys.ENTER, Keys.SHIFT, Keys.ENTER)
    assert page.texts(".found") == ["3 of 3"]
    page.click(".choices button", "Origins")
    assert page.texts(f".found, {CHOSEN}") == ["1 of 1", "Torch.tanh.1.forward"]
    page.one(SEARCH).send_keys(" nowhere")
    assert page.texts(".found") == ["No call matches"]


def test_a_path_leads_from_the_finding_to_the_models_input(browser, blocks):
    page = browser.open(blocks)

    page.click(".call-trees button", "Close all")
    page.click(".finding button", "Follow them")

    path = ["Torch.tanh.1.forward", "Torch.add.0.forward", "Torch.tanh.0.forward", block(0), NET]
    assert page.texts(PATH) == path and page.is_in_view("[aria-selected=true]")
    assert "inferred" in page.one(".input-path").text
    page.click(PATH, "Torch.add.0")
    assert page.texts(PATH) == path and page.texts(CHOSEN) == ["Torch.add.0.forward"]
    assert "Torch.full.0.forward" not in page.texts(".node.on-path .target")
    page.click(".made-by button", "Torch.full.0")
    assert page.texts(f"{CHOSEN}, {PATH}") == ["Torch.full.0.forward"] * 2


def test_recorded_edges_tell_equal_tensors_apart_and_gradients_lead_back_to_the_loss(browser, tmp_path):
    torch = pytest.importorskip("torch")
    from msprobe.pytorch import PrecisionDebugger

    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    with PrecisionDebugger(task="statistics", level="mix", dump_path=str(tmp_path / "dump")).start(model):
        hidden = model(torch.ones(2, 4))  # the first gradient has the same max and min
        first, second = torch.sin(hidden), torch.sin(hidden)
        (torch.exp(first) + second).sum().backward()
    PrecisionDebugger.close()
    page = browser.open(visualize(tmp_path, "-tp", tmp_path / "dump"))

    page.one(SEARCH).send_keys("exp.0.forward")
    assert page.texts(PATH)[:3] == ["Torch.exp.0.forward", "Torch.sin.0.forward", "Functional.linear.0.forward"]
    assert "recorded edges" in page.one(".input-path").text
    page.click(PATH, "Functional.linear")
    assert "parameter:0.weight" in page.one(".values").text
    page.one(SEARCH).send_keys(Keys.CONTROL, "a", Keys.NULL, "linear.0.backward")
    assert sorted(page.texts(".made-by button")) == ["Torch.sin.0.backward", "Torch.sin.1.backward"]
    assert page.texts(PATH)[-1] == "Tensor.sum.0.backward"
    page.click(".call-detail dd button")
    assert page.texts(CHOSEN) == ["Functional.linear.0.forward"]


def test_calls_without_a_partner_keep_their_places_on_their_own_side(browser, tmp_path):
    def record(dump, is_target):
        wrapper = "Module.net.wrap.Wrapper.forward.0"
        dump.forward("Torch.neg.0.forward", [X], [-X], parent=NET)
        dump.forward(f"Torch.{'sin' if is_target else 'topk'}.0.forward", [X[:3]], [X[: 2 + is_target]], parent=NET)
        dump.forward("Torch.abs.0.forward", [-X], [X], parent=NET if is_target else wrapper)
        if not is_target:
            dump.forward(wrapper, [-X], [X], parent=NET)
        dump.forward(NET, [X], [X])

    target, bench = record_pair(tmp_path, record, "statistics")
    page = browser.open(visualize(tmp_path, "-tp", target, "-gp", bench))

    page.click(".call-trees button", "Open all")
    assert lines(page) == [
        ("net Net forward.0",) * 2,
        ("Torch.neg.0.forward",) * 2,
        ("no partner", "Torch.topk.0.forward"),
        ("Torch.sin.0.forward", "no partner"),
        ("no partner", "wrap Wrapper forward.0"),
        ("Torch.abs.0.forward",) * 2,
    ]
    page.click(".choices button", "No partner")
    assert page.texts(".found") == ["1 of 3"] and "float32 [2]" in page.one(".values").text


def test_one_dump_has_one_tree_with_its_statistics_and_no_verdict(browser, tmp_path):
    target, _ = record_pair(tmp_path, three_blocks, "statistics")

    page = browser.open(visualize(tmp_path, "-tp", target))

    assert page.texts(".badge") == ["tree"] and page.all(".mark, .bench, .chart") == []
    assert page.texts(".statistic")[:2] == ["max 2", "min 0.5"]
    assert not {"NaN", "undefined", "null", "pass"} & set(page.one("main").text.split())


@pytest.mark.parametrize("has_bench", [False, True])
def test_the_overflow_check_marks_where_nan_begins(browser, tmp_path, has_bench):
    target, bench = record_pair(tmp_path, lambda *given: three_blocks(*given, factor=np.nan), "statistics")

    page = browser.open(visualize(tmp_path, "-tp", target, "-oc", *(["-gp", bench] if has_bench else [])))

    assert page.texts(".node:has(.tag) .target :is(.name, .tag)") == ["Torch.tanh.1.forward", "NaN begins"]
    assert page.texts(".node.error:not(.strong) .target") == ["Torch.add.1.forward", "h.2 Block forward.0"]
    assert page.texts(".badge, .finding .call") == ["error", "Torch.tanh.1.forward"] and not page.all(".bench .tag")


def test_a_structure_dump_has_a_tree_although_its_modules_enclose_each_other(browser, tmp_path):
    dump = DumpBuilder(tmp_path / "dump")
    dump.parents = {"Torch.<b>.0.forward": block(0), block(0): NET, block(1): block(2), block(2): block(1)}
    dump.save().write_text('{"task": "structure", "data": {}}')

    page = browser.open(visualize(tmp_path, "-tp", dump.folder), width=380)

    page.click(".call-trees button", "Open all")
    assert page.texts(TARGET)[:3] == ["net Net forward.0", "h.0 Block forward.0", "Torch.<b>.0.forward"]
    assert len(page.texts(TARGET)) == 5 and page.evaluate("document.documentElement.scrollWidth") <= 380


def test_calls_without_rows_count_towards_the_pages_limit(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(document, "MAX_ROWS", 3)
    for rank in range(2):
        dump = DumpBuilder(tmp_path / f"step0/rank{rank}")
        dump.parents = {block(0): NET, NET: None}
        dump.save().write_text('{"task": "structure", "data": {}}')

    page = browser.open(visualize(tmp_path, "-tp", tmp_path / "step0"))

    page.click("button.tile.left-out")
    assert "rank's folder alone" in page.one("#explorer .notice").text


def test_the_page_says_how_each_side_and_each_value_was_put_together(browser, tmp_path):
    layout, remark = "the target is split over 4 ranks", "joined along its features from ranks 0 to 3"

    class Writer:
        def __init__(self, folder, output):
            self.folder, self.page = folder, document.Page()

        def add_table(self, table):
            for row in table.calls[0].rows:
                value = row.target
                row.target = BareValue(value.name, value.slot, value.role, value.content, remark=remark)
            self.page.add_table(table, "")

        def finish(self, summary):
            summary.layouts = [layout]
            self.page.write(self.folder.stage("report", "html"), summary)

    sides = record_pair(tmp_path, three_blocks, "statistics")
    page = browser.open(run_job(Request(*sides), Output(tmp_path / "out"), writer=Writer).files[0])

    assert page.texts(".layouts :is(h2, p)") == ["How each side was put together", layout.capitalize()]
    page.one(SEARCH).send_keys("tanh.0")
    assert page.texts(".call-detail .remark") == [remark] * 2
