import json
from pathlib import Path

import pytest
from command import run
from small_runs import record, record_root

from msprobe.config.compare_input import CompareInput, load_compare_input
from msprobe.config.json_file import MAX_JSON_BYTES
from msprobe.core.errors import UserError

CONFIGS = Path(__file__).parents[2] / "configs"
SAMPLE_TABLES = {
    "input.json": ["compare_result_TS.xlsx"],
    "input_all_ranks.json": ["compare_result_rank0_TS.xlsx", "compare_result_rank1_TS.xlsx"],
    "input_chosen_steps.json": ["compare_result_step0_rank0_TS.xlsx", "compare_result_step2_rank0_TS.xlsx"],
}
PATHS = '"npu_path": "a", "bench_path": "b"'


def load(folder, content):
    (folder / "input.json").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_compare_input(folder / "input.json")


@pytest.mark.parametrize("sample", sorted(path.name for path in CONFIGS.glob("input*.json")))
def test_each_sample_compares_what_the_readme_says(tmp_path, monkeypatch, sample):
    monkeypatch.chdir(tmp_path)
    for side in ("npu_dump", "gpu_dump"):
        record_root(tmp_path / side, " ".join(f"step{step}/rank{rank}" for step in range(3) for rank in range(2)))

    ran = run("compare", "-i", CONFIGS / sample, "-c")._replace(folder=tmp_path / "output")

    assert (ran.status, ran.summary["verdict"]) == (0, "pass")
    assert ran.names == [*SAMPLE_TABLES[sample], "report_TS.html", "summary_TS.json"]
    assert f"[{sample}]" in (CONFIGS / "README.md").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_is_read_as_people_save_it(tmp_path, encoding):
    text = '{\r\n\t"npu_path": "~/精度 a+b/",\r\n\t"bench_path": " b/step0/ ",\r\n\t"stack_path": ""\r\n}\r\n\r\n'

    assert load(tmp_path, text.encode(encoding)) == CompareInput(
        Path.home() / "精度 a+b", Path("b/step0"), stack=None, log_rows=False, ranks=None, steps=None
    )


def test_the_keys_of_the_python_functions_are_accepted_too(tmp_path):
    given = load(tmp_path, '{"npu_json_path": "a", "bench_json_path": "b", "stack_json_path": "c", "rank_id": null}')

    assert (given.target, given.bench, given.stack) == (Path("a"), Path("b"), Path("c"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "is empty"),
        ("[]", "does not hold a JSON object"),
        ('{"npu_path": "a"}', 'gives no "bench_path"'),
        ('{"NPU_Path": "a", "bench_path": "b"}', 'unknown key "NPU_Path"\n  try: did you mean "npu_path"?'),
        ('{"npu_path": "a", "bench_pth": "b"}', 'did you mean "bench_path"?'),
        ('{"npu_path": ["a"], "bench_path": "b"}', "\"npu_path\" is ['a']"),
        (f'{{{PATHS}, "npu_path": "c"}}', 'gives "npu_path" twice'),
        (f'{{{PATHS}, "npu_json_path": "c"}}', 'gives both "npu_path" and "npu_json_path"'),
        (f'{{{PATHS}, "rank_id": 0}}', '"rank_id" is 0'),
        (f'{{{PATHS}, "step_id": ["0"]}}', "a list of whole numbers"),
        (f'{{{PATHS}, "is_print_compare_log": "false"}}', "true or false, without quotes"),
        (f"{{{PATHS},}}", "no comma before a closing bracket"),
        (f"// mine\n{{{PATHS}}}", "no comments"),
        ('{"npu_path": "D:\\dump", "bench_path": "b"}', "/ in paths"),
        ('{"npu_path": "精度", "bench_path": "b"}'.encode("gbk"), "save it as UTF-8"),
        ('{"task": "tensor", "data": {}}', "is a dump, not an input.json"),
        pytest.param("[" * 100_000, "is not valid JSON", id="deep"),
        pytest.param(" " * (MAX_JSON_BYTES + 1), "the limit for this kind of file", id="large"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, content, message):
    with pytest.raises(UserError) as refusal:
        load(tmp_path, content)

    assert message in str(refusal.value)
    assert "input.json" in refusal.value.cause


@pytest.mark.parametrize(("stack", "line"), [("elsewhere.json", "other(y)"), ("absent.json", "z = y * 2.0")])
def test_stack_path_stands_in_for_the_stacks_beside_the_dump(tmp_path, monkeypatch, stack, line):
    monkeypatch.chdir(tmp_path)
    record(tmp_path / "a", factor=20)
    record(tmp_path / "b")
    Path("elsewhere.json").write_text(json.dumps({"Torch.mul.0.forward": ["File m.py, line 7, in f, \n other(y)"]}))
    Path("input.json").write_text(f'{{{PATHS}, "stack_path": "{stack}"}}')

    ran = run("compare", "-i", "input.json")

    assert ran.status == 0
    assert f".py:7: {line}" in ran.stdout
    assert ("absent.json does not exist" in ran.stdout) == (stack == "absent.json")
