"""The sizes of a parallel job, and the file that extends the table of module names."""

import pytest
from command import run

from msprobe import UserError
from msprobe.config.module_names import load_module_names
from msprobe.config.parallel_sizes import ParallelSizes


def test_groups_follow_the_order_of_the_ranks():
    usual, other = ParallelSizes(tp=2, pp=2), ParallelSizes(tp=2, pp=2, order="tp-pp-dp")

    assert usual.groups_of(5, 8) == {"tp": (4, 5), "dp": (5, 7), "pp": (1, 5)}
    assert other.groups_of(5, 8) == {"tp": (4, 5), "pp": (5, 7), "dp": (1, 5)}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--tp 0", "tp is 0"),
        ("--tp 1 2 4", "--tp has 3 values"),
        ("--rank_size 6 --tp 4", "6 ranks cannot be split with tp 4"),
        ("--order tp-pp", "name tp, dp and pp once each"),
    ],
)
def test_sizes_that_make_no_job_are_refused(options, words):
    ran = run("compare", "a", "b", *options.split())

    assert ran.status == 2 and words in ran.stderr


def test_a_file_extends_the_table(tmp_path):
    path = tmp_path / "names.yaml"
    path.write_text("version: 1\nnames:\n  wo: o_proj\n  backbone:\nfused:\n  wqkv: [q_proj, k_proj, v_proj]\n")

    names = load_module_names(path)

    assert names.usual_path("backbone.layers.3.self_attention.wo") == "layers.3.self_attn.o_proj"
    assert names.fused["wqkv"] == names.fused["qkv_proj"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("- wo", "holds no mapping"),
        ("name: {wo: o_proj}", 'did you mean "names"'),
        ("version: 2", "has version 2"),
        ("names: {wo: [a, b]}", "one name, or nothing"),
        ("names: {attn.wo: o_proj}", "is a path"),
        ("fused: {wqkv: q_proj}", "two or more names"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, text, words):
    (tmp_path / "names.yaml").write_text(text)

    with pytest.raises(UserError, match=words):
        load_module_names(tmp_path / "names.yaml")
