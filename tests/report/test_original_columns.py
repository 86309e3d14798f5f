"""mindstudio-probe's columns and cell spellings: `-i` follows its 8.x, and `-tp` its 26.x."""

import json

import numpy as np
import pytest
from command import compare
from dump_builder import DumpBuilder, record_pair
from small_runs import CULPRIT, X, two_sides

IDENTITY = "NPU Name,Bench Name,NPU Dtype,Bench Dtype,NPU Tensor Shape,Bench Tensor Shape"
GRAD = "NPU Requires_grad,Bench Requires_grad"
STATISTICS = "NPU max,NPU min,NPU mean,NPU l2norm,Bench max,Bench min,Bench mean,Bench l2norm,Requires_grad Consistent"
METRICS = "Cosine,EucDist,MaxAbsErr,MaxRelativeErr,One Thousandth Err Ratio,Five Thousandths Err Ratio"
DIFFS = "Max diff,Min diff,Mean diff,L2norm diff,MaxRelativeErr,MinRelativeErr,MeanRelativeErr,NormRelativeErr"
ACCURACY = "Accuracy Reached or Not"
MIDDLE = {
    "tensor": f"{METRICS},{STATISTICS},{ACCURACY},Err_message,NPU_Stack_Info,Data_name,Result",
    "statistics": f"{DIFFS},{STATISTICS},Result,Err_message,NPU_Stack_Info",
    "md5": "NPU MD5,BENCH MD5,Requires_grad Consistent,Result,NPU_Stack_Info,Err_message",
}
CALL = "Torch.mul.0.forward"


def floats(*values):
    return np.array(values, np.float32)


def cells(row, columns):
    return [row[column] for column in columns.split(",")]


def output_row(folder, target, bench, mode="tensor", form="-i"):
    """The row of one call's output, from a workbook. The call's input is the same on both sides."""
    sides = record_pair(folder, lambda dump, is_target: dump.forward(CALL, [X], [target if is_target else bench]), mode)
    return compare(folder, *sides, "--xlsx", form=form).rows[f"{CALL}.output.0"]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["-i", "-tp"])
@pytest.mark.parametrize("mode", MIDDLE)
def test_the_originals_columns_come_first_in_the_order_of_8x(tmp_path, mode, form):
    row = compare(tmp_path, *two_sides(tmp_path, mode), form=form).rows[f"{CULPRIT}.output.0"]

    assert ",".join(row) == f"{IDENTITY},{GRAD},{MIDDLE[mode]},Verdict,Origin,Reason,RelativeL2"


def test_metrics_are_unrounded_number_cells(tmp_path):
    row = output_row(tmp_path, floats(3, 4), floats(3, 3))

    assert cells(row, METRICS) == pytest.approx([21 / (5 * 18**0.5), 1, 1, 1 / 3, 0.5, 0.5], rel=1e-15)
    assert row["RelativeL2"] == pytest.approx(18**-0.5, rel=1e-15)
    assert cells(row, "NPU Dtype,NPU Tensor Shape,NPU max,Bench max") == ["torch.float32", "[2]", 4, 3]
    assert row["Data_name"] == f"['{CALL}.output.0.npy', '{CALL}.output.0.npy']"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "bench", "accuracy", "result", "verdict"),
    [
        pytest.param(X, X, "Yes", "pass", "pass", id="equal"),
        pytest.param(-X, X, "No", "error", "error", id="opposite"),
        pytest.param(floats(10, 22), floats(10, 20), "No", "error", "error", id="absolute error above 1"),
        pytest.param(floats(1, 0.2), floats(1, 0), "No", "error", "error", id="cosine under 0.99"),
        pytest.param(floats(1, 0.1), floats(1, 0), "No", "error", "error", id="within mindstudio-probe's rules"),
        pytest.param(floats(0, 0), floats(0.5, 0), "No", "error", "error", id="zeros"),
        pytest.param(np.float32(9), np.float32(1), "No", "error", "error", id="0-d"),
        pytest.param(
            floats(1e8 + 8, 2e8), floats(1e8, 2e8), "No", "pass", "pass", id="only mindstudio-probe's rules fail"
        ),
        pytest.param(X.astype(np.float16), X, "Yes", "error", "pass", id="another dtype"),
        pytest.param(floats(1, np.nan), floats(1, np.nan), "Yes", "pass", "pass", id="NaN agrees"),
        pytest.param(floats(1, 2), floats(1, np.nan), "No", "error", "error", id="NaN disagrees"),
        pytest.param(floats(1, np.inf), floats(1, -np.inf), "No", "error", "error", id="infinities disagree"),
        pytest.param(X[:3], X, "No", "error", "error", id="another shape"),
    ],
)
def test_the_originals_tensor_rules_stand_beside_ours(tmp_path, target, bench, accuracy, result, verdict):
    row = output_row(tmp_path, target, bench)

    assert cells(row, f"{ACCURACY},Result,Verdict") == [accuracy, result, verdict]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "target", "in_8x", "in_26x"),
    [
        ("statistics", X, None, "pass"),
        ("statistics", X * np.float32(1.2), "Warning", "error"),
        ("statistics", X * 3, "Warning", "error"),
        ("statistics", floats(1, -2, 3, np.nan), "Warning", "error"),
        ("statistics", X.reshape(2, 2), "Warning", "error"),
        ("md5", X, "pass", "pass"),
        ("md5", X[::-1], "Different", "error"),
        ("md5", X.reshape(2, 2), "Different", "error"),
    ],
)
def test_result_has_the_words_of_each_generation(tmp_path, mode, target, in_8x, in_26x):
    rows = [output_row(tmp_path / form, target, X, mode, form) for form in ("-i", "-tp", "paths")]

    assert [row["Result"] for row in rows] == [in_8x, in_26x, in_26x]
    assert len({row["Verdict"] for row in rows}) == 1


@pytest.mark.parametrize(
    ("form", "expected"),
    [("-i", [2, 0, 1, "100.0%", "N/A"]), ("-tp", [2, 0, 1, "100.0%", "inf"])],
)
def test_differences_of_statistics_are_signed_and_relative_errors_are_percentages(tmp_path, form, expected):
    row = output_row(tmp_path, floats(4, -2), floats(2, -2), "statistics", form)

    assert cells(row, "Max diff,Min diff,Mean diff,MaxRelativeErr,MeanRelativeErr") == expected
    assert row["MinRelativeErr"] == ("0.0%" if form == "-i" else 0)


def test_err_message_is_a_json_list_only_in_26x(tmp_path):
    messages = [output_row(tmp_path / form, X[:3], X, "statistics", form)["Err_message"] for form in ("-i", "-tp")]

    assert messages[0] == "shape [3] against [4]"
    assert "error: the shapes differ" in json.loads(messages[1])


@pytest.mark.parametrize(
    ("mode", "form", "column", "word"),
    [
        ("tensor", "-i", ACCURACY, "None"),
        ("statistics", "-i", "Result", "N/A"),
        ("md5", "-i", "Result", "N/A"),
        ("statistics", "-tp", "Result", "pass"),
    ],
)
def test_an_unmatched_row_passes_the_originals_gates_and_is_a_warning_of_ours(tmp_path, mode, form, column, word):
    def record(dump, is_target):
        dump.forward(CALL, [X], [X, X * 7][: 1 + is_target])

    row = compare(tmp_path, *record_pair(tmp_path, record, mode), form=form).rows[f"{CALL}.output.1"]

    assert cells(row, f"Bench Name,Bench Dtype,{column},Verdict") == ["N/A", "N/A", word, "warning"]


def test_a_dtypes_spelling_in_another_framework_does_not_fail(tmp_path):
    sides = [
        DumpBuilder(tmp_path / name, "statistics", name).forward(CALL, [X], [X]) for name in ("mindspore", "pytorch")
    ]

    row = compare(tmp_path, *(side.save() for side in sides), form="-tp").rows[f"{CALL}.output.0"]

    assert cells(row, "NPU Dtype,Bench Dtype,Result,Verdict") == ["Float32", "torch.float32", "pass", "pass"]


def test_values_that_are_no_tensors_are_spelled_as_in_the_original(tmp_path):
    values = [3, True, "mean", None, {"type": "slice", "value": [0, 1, None]}, {"type": "torch.Size", "value": [3, 2]}]
    sides = record_pair(tmp_path, lambda dump, _: dump.forward(CALL, values, [floats(-np.inf, np.inf)], line="f(x)"))

    rows = list(compare(tmp_path, *sides, form="-i").rows.values())

    assert [cells(row, "NPU Dtype,NPU Tensor Shape,NPU min,NPU mean") for row in rows] == [
        ["<class 'int'>", "[]", 3, 3],
        ["<class 'bool'>", "[]", True, True],
        ["<class 'str'>", "[]", "mean", "mean"],
        ["None", "None", "None", "None"],
        ["slice", "(3,)", "None", "None"],
        ["torch.Size", "[3, 2]", "None", "None"],
        ["torch.float32", "[2]", "-inf", "Nan"],
    ]
    assert cells(rows[0], "Cosine,Data_name") == ["unsupported", "['-1', '-1']"]
    assert [row["NPU_Stack_Info"] for row in rows[:2]] == [
        r"['File /home/user/model.py, line 7, in forward, \n f(x)']",
        "N/A",
    ]


@pytest.mark.parametrize(
    ("form", "output", "checksum"), [("-i", floats(1, -2, 3, 4, 5, -6), "4e0dadec"), ("-tp", False, "ea0c4734")]
)
def test_checksum_cells_hold_the_originals_crc(tmp_path, form, output, checksum):
    assert output_row(tmp_path, output, output, "md5", form)["NPU MD5"] == checksum
