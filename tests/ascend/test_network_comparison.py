"""A small network, run in float32 as ground truth and in float16 as a device would: fused, renamed and packed."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
from ascend_builder import TIME, Stored, dump_name, node, on_device, write_dump, write_graph
from command import run

import msprobe
from msprobe.comparison.measure.resume import ResumeFolder

RANDOM = np.random.default_rng(0)
IMAGE, FILTERS, WEIGHTS = (RANDOM.normal(size=shape).astype("f4") for shape in ((2, 3, 4, 5), (20, 3, 1, 1), (20, 18)))
NCHW = {"origin_format": "NCHW"}
GRAPH = [
    node("image", "Data", outputs=[NCHW]),
    node("trans_0", "TransData", ["image:0"], [], [NCHW]),
    node("filters", "Const", outputs=[NCHW]),
    node(
        "conv/relu",
        "Conv2D",
        ["trans_0:0", "filters:0"],
        ["conv", "relu"],
        [{"_datadump_origin_name": "relu", "origin_format": "NHWC"}],
    ),
    node("pool", "ReduceMeanD", ["conv/relu:0"]),
    node("weights", "Const"),
    node("fc.1", "MatMulV2", ["", "pool:0", "image:-1", "weights:0"], ["fc"]),
    node("softmax", "SoftmaxV2", ["fc.1:0"]),
]
OPERATORS = ["conv/relu", "pool", "fc.1", "softmax"]


def forward(dtype, fault=None):
    def result(name, value):
        return (value * (1 + 0.1 * (name == fault))).astype(dtype).astype("f4")

    t = {name: result(name, value) for name, value in (("image", IMAGE), ("filters", FILTERS), ("weights", WEIGHTS))}
    t["relu"] = result("conv/relu", np.einsum("nchw,ocxy->nohw", t["image"], t["filters"]).clip(0))
    t["pool"] = result("pool", t["relu"].mean((2, 3)))
    t["fc"] = result("fc.1", t["pool"] @ t["weights"])
    t["softmax"] = result("softmax", np.exp(t["fc"]) / np.exp(t["fc"]).sum(1, keepdims=True))
    return {name: value.astype(dtype) for name, value in t.items()}


def write_device(folder, fault=None, with_inputs=True):
    t = forward("f2", fault)
    image, relu = on_device(t["image"], "NC1HWC0"), on_device(t["relu"], "NC1HWC0", "NHWC")
    fc, weights, pool = (on_device(t[name], "FRACTAL_NZ") for name in ("fc", "weights", "pool"))
    operators = [
        ("TransData", "trans_0", [Stored(t["image"], "NCHW")], image),
        ("Conv2D", "conv_relu", [image, on_device(t["filters"], "FRACTAL_Z")], relu),
        ("ReduceMeanD", "pool", [relu], t["pool"]),
        ("MatMulV2", "fc_1", [pool, weights], fc),
        ("SoftmaxV2", "softmax", [fc], t["softmax"]),
    ]
    for turn, (kind, name, inputs, output) in enumerate(operators, 1):
        write_dump(folder / dump_name(kind, name, turn), [output], inputs * with_inputs)
    return folder


def write_truth(folder, tensors):
    folder.mkdir(exist_ok=True)
    for turn, (name, value) in enumerate(tensors.items()):
        np.save(folder / f"{name}.0.{TIME + turn}.npy", value)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_truth(tmp_path / "truth", forward("f4"))
    write_graph(tmp_path / "graph.json", GRAPH)
    return tmp_path


def compare(**options):
    return msprobe.compare("device", "truth", fusion_rule_file="graph.json", **options)


def old_compare(*flags, bench="truth"):
    return run("msaccucmp", "compare", "-m", "device", "-g", bench, "-out", "out", *flags)


def table(home, pattern="result_*.csv"):
    (path,) = (home / "out").glob(pattern)
    header, *rows = csv.reader(path.read_text().splitlines())
    return header, [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("with_inputs", [True, False])
@pytest.mark.parametrize("fault", [None, *OPERATORS])
def test_the_faulty_operator_is_the_only_finding(home, fault, with_inputs):
    write_device(home / "device", fault, with_inputs)

    result = compare()

    assert [finding.call for finding in result.findings] == ([fault] if fault else [])
    assert result.verdict == ("error" if fault else "pass")


def test_the_table_has_the_old_columns_and_metrics(home):
    write_device(home / "device", "fc.1")

    ran = run("compare", "-m", "offline_data", "-tp", "device", "-gp", "truth", "-fr", "graph.json", "-o", "out")

    header, rows = table(home)
    assert ran.status == 0 and "declared NHWC, and its ground truth was taken as NCHW" in ran.stdout
    assert header[:9] == "Index OpType NPUDump DataType Address GroundTruth DataType TensorIndex Shape".split()  # noqa: SIM905
    assert [(row["Index"], row["GroundTruth"]) for row in rows[:5:2]] == [
        ("0", "image"),
        ("1", "*"),
        ("3", "conv,relu"),
    ]
    row = next(row for row in rows if row["TensorIndex"] == "fc.1:output:0")
    a, g = (forward(*side)["fc"].astype(float).ravel() for side in (("f2", "fc.1"), ("f4",)))
    p, q = (np.maximum((x - x.min()) / np.ptp(x), 2**-23) for x in (a, g))
    p, q, gap, ratio, norm = p / p.sum(), q / q.sum(), abs(a - g), abs(a / g - 1), np.linalg.norm
    expected = [a @ g / norm(a) / norm(g), gap.max(), ratio.sum(), norm(gap) / norm(g), p @ np.log(p / q)]
    expected += [gap.mean(), np.sqrt(np.mean(gap**2)), ratio.max(), ratio.mean()]
    assert [float(row[name]) for name in header[9:14] + header[15:19]] == pytest.approx(expected, abs=1e-6)
    assert row["StandardDeviation"] == f"({a.mean():.3f};{a.std():.3f}),({g.mean():.3f};{g.std():.3f})"
    assert (row["Shape"], row["Origin"]) == ("[2,18]", "introduced")
    assert len(list((home / "out").glob("report_*.html"))) == 1


def test_two_runs_of_a_device_are_compared_without_their_padding(home):
    write_device(home / "device", "pool")
    write_device(home / "rerun")
    clean_padding = on_device(forward("f2")["image"], "NC1HWC0", padding=0)
    write_dump(
        home / "rerun" / dump_name("TransData", "trans_0"), [clean_padding], [Stored(IMAGE.astype("f2"), "NCHW")]
    )

    result = msprobe.compare("device", "rerun")

    assert [finding.call for finding in result.findings] == ["pool"]
    assert list(result.to_dataframe().columns).count("Address") == 2


def test_a_fused_run_is_compared_with_an_unfused_one_by_original_names(home):
    write_device(home / "device", "conv/relu")
    t = forward("f2")
    write_dump(home / "unfused" / dump_name("Relu", "relu_op"), [Stored(t["relu"], "NCHW")])
    write_graph(home / "unfused.json", [node("relu_op", "Relu", originals=["relu"])])

    result = msprobe.compare("device", "unfused", fusion_rule_file="graph.json", close_fusion_rule_file="unfused.json")

    assert ([finding.call for finding in result.findings], result.coverage.compared) == (["conv/relu"], 2)


def rewrite_last(home, outputs):
    write_dump(home / "device" / dump_name("SoftmaxV2", "softmax", 5), outputs, [forward("f2")["fc"]])


def damage(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "verdict", "text"),
    [
        (lambda home: next(home.glob("device/*.pool.*")).unlink(), "warning", "no dump of pool"),
        (lambda home: next(home.glob("truth/pool.*")).unlink(), "warning", "nothing for pool:output:0"),
        (lambda home: write_dump(home / "device" / dump_name("Add", "odd"), [IMAGE]), "warning", "does not have odd"),
        (lambda home: next(home.glob("device/*.softmax.*")).unlink(), "error", "stops early"),
        (lambda home: damage(next(home.glob("device/*.pool.*"))), "error", "cut short"),
        (lambda home: next(home.glob("device/*.pool.*")).write_bytes(b""), "error", "too few for a dump"),
        (lambda home: damage(next(home.glob("truth/pool.*"))), "error", "cut short"),
        (lambda home: np.save(next(home.glob("truth/fc.*")), np.ones((2, 17))), "error", "[2, 18] against [2, 17]"),
        (lambda home: rewrite_last(home, []), "warning", "only the bench has softmax:output:0"),
        (lambda home: rewrite_last(home, [np.tile(forward("f2")["softmax"], (2, 1))]), "error", "[4, 18] against"),
        (lambda home: write_graph(home / "graph.json", [*GRAPH, node("fc_1", "Add")]), "warning", "any of fc.1, fc_1"),
        (lambda home: write_graph(home / "graph.json", [*GRAPH, node("done", "Send")]), "pass", "agree"),
        (lambda home: write_graph(home / "graph.json", [node("x", "Add")]), "error", "nothing was compared"),
    ],
)
def test_what_is_missing_or_damaged_decides_the_verdict(home, change, verdict, text):
    write_device(home / "device")
    change(home)

    result = compare(output="out")

    assert result.verdict == verdict and text in repr(result)


def test_every_dump_that_the_graph_lacks_is_named(home):
    write_device(home / "device")
    for number in range(6):
        write_dump(home / "device" / dump_name("Add", f"odd{number}"), [IMAGE])

    compare(output="out")

    summary = next(home.glob("out/summary_*.json")).read_text()
    assert all(f"the graph does not have odd{number}" in summary for number in range(6))


@pytest.mark.parametrize("content", ["", "[]", '{"graph": []}', '{"graph": [{"op": [{"name": 1}]}]}', '{"graph": 3}'])
def test_a_file_that_is_no_graph_is_refused(home, content):
    write_device(home / "device")
    (home / "graph.json").write_text(content)

    with pytest.raises(msprobe.UserError, match=r"graph\.json is not"):
        compare()


def test_the_latest_file_of_an_operator_counts(home):
    write_device(home / "device")
    write_dump(home / "device" / f"ReduceMeanD.pool.3.3.{TIME - 5}", [np.zeros((2, 20), "f2")])

    assert compare().verdict == "pass"


@pytest.mark.parametrize(("factor", "findings"), [(1, []), (2, ["fc_dequant"])])
def test_quantisation_is_no_fault_and_a_wrong_scale_is(home, factor, findings):
    shutil.rmtree(home / "truth")
    x = RANDOM.normal(size=(8, 20)).astype("f4")
    write_truth(home / "truth", {"x": x, "w": WEIGHTS, "fc": x @ WEIGHTS})
    steps = abs(x).max() / 127, abs(WEIGHTS).max() / 127
    small = (x / steps[0]).round().astype("i1")
    sums = small.astype("i4") @ (WEIGHTS / steps[1]).round().astype("i4")
    write_dump(home / "device" / dump_name("AscendQuant", "fc_quant"), [small], [x.astype("f2")])
    write_dump(home / "device" / dump_name("MatMulV2", "fc", 2), [sums], [small, WEIGHTS.astype("i1")])
    result = (sums * steps[0] * steps[1] * factor).astype("f2")
    write_dump(home / "device" / dump_name("AscendDequant", "fc_dequant", 3), [result], [sums])
    nodes = [
        node("x", "Data"),
        node("w", "Const"),
        node("fc_quant", "AscendQuant", ["x:0"]),
        node("fc", "MatMulV2", ["fc_quant:0", "w:0"], outputs=[{"dtype": "DT_INT32"}]),
    ]
    write_graph(home / "graph.json", [*nodes, node("fc_dequant", "AscendDequant", ["fc:0"])])
    write_graph(home / "quant.json", [*nodes, node("fc_dequant", "AscendDequant", ["fc:0"], ["fc"])])

    result = compare(quant_fusion_rule_file="quant.json")

    assert ([finding.call for finding in result.findings], result.coverage.compared) == (findings, 2)


@pytest.mark.slow
@pytest.mark.parametrize("is_automatic", [True, False])
def test_slices_are_joined_and_a_missing_one_is_an_error(home, is_automatic):
    whole = forward("f2")["pool"]
    table_of_slices = [[[{"lower": 0, "higher": 2}, {"lower": a, "higher": b}]] for a, b in ((0, 12), (12, 20))]
    plan = {"threadMode": is_automatic, "slice_instance_num": 2, "outputCutList": [[1, 2]]}
    for thread, part in enumerate(np.split(whole, [12], 1)):
        name = "sgt_graph_0_pool" + ("" if is_automatic else f"_lxslice{thread}")
        path = home / "device" / f"Mean.{name}.1.3.{TIME - thread}.4.0.{thread * is_automatic}.0"
        own = {"output_tensor_slice": table_of_slices if is_automatic else [table_of_slices[thread]]}
        write_dump(path, [Stored(part, shape=whole.shape)], attribute=plan | own)
    write_graph(home / "graph.json", [node("pool", "ReduceMeanD")])

    assert (compare().verdict, compare().coverage.compared) == ("pass", 1)
    path.unlink()
    assert "2 FFTS+ slices, and 1" in compare().incomplete[0]


def test_a_whole_recording_gives_a_table_for_the_last_step_of_each_device(home):
    for place, fault in (("0/model/1/2", "pool"), ("0/model/1/10", None), ("1/model/1/10", "fc.1")):
        write_device(home / "device" / place, fault)
    write_graph(home / "graphs/other.json", [], "other")
    write_graph(home / "graphs/any.json", GRAPH)

    old_compare("-f", "graphs")

    findings = json.loads(next(home.glob("out/summary_*")).read_text())["findings"]
    assert [(finding["call"], finding["rank"], finding["step"]) for finding in findings] == [("fc.1", 1, 10)]
    assert sorted(path.name[:17] for path in home.glob("out/*.csv")) == ["0_model_10_result", "1_model_10_result"]


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "chosen"), [("-r 2,-1,4", "2 6 8"), ("-r ,3,", "1 2 3"), ("-s 5,7", "5 7")])
def test_operators_are_chosen_by_id(home, flags, chosen):
    write_device(home / "device")

    old_compare("-f", "graph.json", *flags.split())

    assert sorted({row["OpSequence"] for row in table(home)[1]}) == chosen.split()


def test_chosen_and_custom_metrics_and_a_limit(home):
    write_device(home / "device")
    (home / "own/algorithm").mkdir(parents=True)
    (home / "own/algorithm/alg_Size.py").write_text("def compare(a, g, args):\n    return f'{a.size}{args.unit}', ''")

    ran = old_compare("-f", "graph.json", "-alg", "1", "Size,0", "-c", "own", "-a", "Size:unit=x", "-max", "30")

    header, rows = table(home)
    assert header[9:13] == ["MaxAbsoluteError", "Size", "CosineSimilarity", "CompareFailReason"]
    assert rows[-1]["Size"] == "30x"
    assert "Verdict    warning" in ran.stdout and "only the first 30 elements" in ran.stdout


def test_the_advisor_names_an_overflow_and_the_mapping_lists_files(home):
    write_device(home / "device")
    write_dump(home / "device" / dump_name("ReduceMeanD", "pool", 3), [np.full((2, 20), 65504, "f2")])

    old_compare("-f", "graph.json", "-advisor")
    old_compare("-f", "graph.json", "-map")

    assert [row["TensorIndex"] for row in table(home)[1] if row["OverFlow"] == "YES"] == ["pool:output:0"]
    assert (home / "out/advisor_summary.txt").read_text().startswith("Detection Type: FP16 Overflow\nOperator Index: 4")
    assert table(home, "mapping_*.csv")[1][-1]["GroundTruthPath"].startswith("truth/softmax.0.")


def test_detail_lists_every_element_and_ranks_nan_first(home):
    write_device(home / "device")
    broken = forward("f2")["relu"]
    broken[1, 17, 2, 3], broken[0, 0, 0, 1] = np.nan, 50
    write_dump(home / "device" / dump_name("Conv2D", "conv_relu", 2), [on_device(broken, "NC1HWC0", "NHWC")])
    (home / "out").mkdir()
    (home / "out/conv_relu_output_0_9000.csv").touch()

    assert old_compare("-f", "graph.json", "-op", "conv/relu", "-n", "2", "-ml", "500").status == 0

    assert [row["N C H W"] for row in table(home, "*absolute_error_topn.csv")[1]] == ["1 17 2 3", "0 0 0 1"]
    assert [len(table(home, f"*_0_{start}.csv")[1]) for start in (0, 500)] == [500, 300]
    assert not (home / "out/conv_relu_output_0_9000.csv").exists()
    assert "TotalCount:800\nNPUDump:conv/relu\n" in (home / "out/conv_relu_output_0_summary.txt").read_text()
    np.testing.assert_array_equal(np.load(home / "out/conv_relu_output_0.npy"), broken)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "bench", "expected"),
    [
        ([1e20, 2e20], [1e20, 2e20], {"CosineSimilarity": "1.000000", "MaxAbsoluteError": "0.000000"}),
        ([1.0, 2.0], [0.0, 0.0], {"CosineSimilarity": "NaN", "RelativeEuclideanDistance": "inf"}),
        (3.0, -4.0, {"CosineSimilarity": "NaN", "MaxAbsoluteError": "7.000000"}),
        ([True, False], [True, True], {"MeanAbsoluteError": "0.500000"}),
        ([np.nan, 1.0], [1.0, 1.0], {"CosineSimilarity": "nan", "MaxAbsoluteError": "nan"}),
    ],
)
def test_file_compare_has_none_of_the_old_blind_spots(home, target, bench, expected):
    np.save("a.npy", target)
    np.save("b.npy", bench)

    assert run("msaccucmp", "file_compare", "-m", "a.npy", "-g", "b.npy", "-out", "out").status == 0

    lines = dict(line.split(": ") for line in next(home.glob("out/file_result_*.txt")).read_text().splitlines())
    assert len(lines) == 8 and lines.items() >= expected.items()


def test_nan_is_a_finding_even_without_ground_truth(home):
    write_device(home / "device")
    rewrite_last(home, [np.full((2, 18), np.nan, "f2")])
    next(home.glob("truth/softmax.*")).unlink()

    assert [(finding.call, finding.kind) for finding in compare().findings] == [("softmax", "overflow or NaN")]


def test_without_a_graph_unused_ground_truth_is_no_pass(home):
    write_dump(home / "device" / dump_name("Mean", "pool"), [forward("f2")["pool"]])

    assert msprobe.compare("device", "truth").verdict == "warning"


def test_a_quantised_span_ends_at_a_float_output_whatever_its_name(home):
    write_device(home / "device", "softmax")
    quantised = [node("pool", "AscendQuant", ["conv/relu:0"]) if entry["name"] == "pool" else entry for entry in GRAPH]
    write_graph(home / "graph.json", quantised)
    rewrite_last(home, [forward("f2")["softmax"] * 3])

    assert [finding.call for finding in compare().findings] == ["softmax"]


def test_a_packed_tensor_equals_its_nd_twin_in_the_frameworks_order(home):
    write_dump(home / "device" / dump_name("Relu", "act"), [on_device(IMAGE, "NC1HWC0", "NHWC")])
    write_dump(home / "rerun" / dump_name("Relu", "act"), [IMAGE.transpose(0, 2, 3, 1)])

    assert msprobe.compare("device", "rerun").verdict == "pass"


def test_a_policy_names_an_operator(home):
    write_device(home / "device", "softmax")
    (home / "policy.yaml").write_text("version: 1\naccept:\n  - match: softmax\n    reason: known\n")

    assert not compare(policy="policy.yaml").findings


@pytest.mark.slow
def test_a_comparison_that_was_stopped_is_resumed_with_its_metrics(home, monkeypatch):
    write_device(home / "device", "pool")
    words = ["compare", "-m", "offline_data", "-tp", "device", "-gp", "truth", "-fr", "graph.json", "-o"]
    with monkeypatch.context() as patch:
        patch.setattr(ResumeFolder, "__exit__", lambda *_: None)  # as after a kill
        run(*words, "out")
    whole = table(home, "*.csv")
    next((home / "out").glob("*.csv")).unlink()

    ran = run(*words, "out", "--resume")

    assert re.search(r"[1-9]\d* measurements were taken over", ran.stdout) and table(home, "*.csv") == whole
