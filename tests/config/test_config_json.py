import json
from pathlib import Path

import jsonschema
import pytest
from command import run
from hypothesis import given, settings
from hypothesis import strategies as st

from msprobe.config.config_json.schema import TASKS, Config
from msprobe.config.config_json.starter import EVERYDAY_KEYS
from msprobe.config.config_json.validation import check_config
from msprobe.config.remarks import Severity
from msprobe.core.errors import UserError

SAMPLES = Path(__file__).parents[2] / "configs"


@pytest.fixture
def saved(tmp_path):
    def save(content, name="config.json"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return save


def remarks(severity, **content):
    checked = check_config({"dump_path": "dump", **content}, "config.json")
    return [f"{remark.cause} / {remark.remedy}" for remark in checked.remarks if remark.severity is severity]


def section(task, level="L1", **keys):
    return {"task": task, "level": level, task: keys}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"steps": [3]}, '"steps" is [3], but there is no such key / did you mean "step"?'),
        ({"Level": "L0"}, 'did you mean "level"?'),
        ({"summary_mode": "md5"}, 'move it into the section "statistics"'),
        ({"lists": ["a"]}, 'did you mean "list", in the section "statistics"?'),
        (section("tensor", step=[1]), "move it to the top level"),
        (section("tensor", overflow_nums=1), "it is a key of overflow_check"),
        ({"task": "tensors"}, 'did you mean "tensor"?'),
        ({"level": "l0"}, 'did you mean "L0"?'),
        ({"level": "L3"}, '"level" is "L3" / use one of "L0"'),
        ({"statistics": None}, '"statistics" is null / make it an object'),
        ({"step": 3}, "make it a list"),
        ({"step": [True]}, "in place of true"),
        ({"step": [2_000_000]}, "up to 1,000,000"),
        ({"step": ["5-2"]}, 'write "2-5"'),
        ({"rank": [-1]}, "in place of -1"),
        ({"dump_path": ""}, '"dump_path" is not given'),
        ({"dump_path": "C:\temp"}, "write / between folders"),
        (section("statistics", data_mode=["fwd"]), '"statistics.data_mode[0]" is "fwd"'),
        (section("statistics", data_mode=["all", "input"]), '["all"] alone'),
        (section("statistics", list="relu"), "make it a list"),
        (section("statistics", list=["name-regex(a(b)"]), "correct the pattern"),
        (section("statistics", slice=[{"ende": 4}]), 'did you mean "end"?'),
        (section("statistics", scope=["relu"]), "write full names"),
        (section("statistics", "L0", scope=["Torch.add.0.forward"]), "Module.fc.Linear.forward.0"),
        (section("tensor", summary_mode="sha1"), '"tensor.summary_mode" is "sha1"'),
        (section("tensor", diff_nums=-7), "-1 for no limit"),
        (section("tensor", bench_path="."), 'set "summary_mode" to "md5"'),
        (section("tensor", online_run_ut=True), 'give "host" and "port"'),
        (section("tensor", "L2", scope=["Torch.add.0.backward"]), "saved gradient files"),
        ({**section("tensor"), "async_dump": True}, '"tensor.list" is []'),
        ({**section("statistics", summary_mode="md5"), "async_dump": True}, '"async_dump" is true'),
        (section("overflow_check", overflow_nums=0), '"overflow_check.overflow_nums" is 0'),
        (section("overflow_check", "debug"), "use level L0"),
        (section("free_benchmark", preheat_step=0), "1 or more"),
        (section("free_benchmark", if_preheat="false"), "without quotes"),
        (section("free_benchmark", handler_type="fix", if_preheat=True), "if_preheat"),
        (section("free_benchmark", handler_type="fix", pert_mode="add_noise"), "pert_mode"),
        (section("free_benchmark", pert_mode="to_cpu"), "fuzz_device"),
        (section("free_benchmark", list=["a"], scope=["b"]), "empty one of them"),
        (section("grad_probe", bounds=[0, 0, 1]), "greater than the one before"),
        (section("nan_check", data_mode=["input"]), 'add "output"'),
        ({"load": {"depth": 2}}, '"load.path" is not given'),
        ({"load": {"path": 3, "modules": ["Module.a.B.forward.0"]}}, '"load.path" is 3'),
    ],
)
def test_one_fault_gives_one_error_that_names_it(content, expected):
    (error,) = remarks(Severity.ERROR, **content)

    assert expected in error


def test_all_faults_are_reported_at_once_across_keys_too(saved):
    content = {"task": "tensor", "steps": [1], "level": "L1", "async_dump": True, "tensor": {"file_format": "pt"}}

    ran = run("config", "validate", saved(content))

    assert (ran.status, ran.stdout.count("  error: ")) == (2, 4)
    assert all(key in ran.stdout for key in ("steps", "file_format", "dump_path", "tensor.list"))


def test_a_misspelt_key_is_not_also_reported_as_missing():
    (error,) = check_config({"dumppath": "dump"}, "config.json").remarks

    assert error.remedy == 'did you mean "dump_path"?'


def test_the_originals_misreadings_are_not_imitated():
    config = check_config(
        {"dump_path": "d", "seed": 0, "step": ["3", "2-4", 0], "statistics": {"list": ["a"]}}, ""
    ).config

    assert (config.seed, config.step.items(), config.statistics.names) == (0, [0, "2-4"], ["a"])
    assert (config.free_benchmark.if_preheat, config.free_benchmark.max_sample) == (False, 20)


@pytest.mark.parametrize(
    "content",
    [
        {"task": "", "rank": None, "$schema": "schema.json", "_comment": "step 3 only"},
        {"seed": 1234, "is_deterministic": False, "acl_config": "", "tensor": {"backward_input": ""}},
        section("statistics", "mix", scope=["Module.0.Linear.forward.0", "Torch.add.0.backward"]),
        section("tensor", scope=["Torch.add.0.forward"], file_format="bin"),
        {**section("run_ut", is_online=True, host="127.0.0.1", port=5000), "dump_path": None},
    ],
)
def test_what_users_files_hold_passes_in_silence(content):
    assert check_config({"dump_path": "dump", **content}, "config.json").remarks == []


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"tensor": {"lists": []}}, "this task does not read that section"),
        ({"tensor": {"list": ["relu"]}}, 'set "task" to "tensor"'),
        (section("structure"), "mix is used"),
        (section("run_ut", error_data_path="/no/such/folder"), "does not exist here"),
        (section("statistics", "debug", list=["a"]), "all that save() is given"),
        ({"seed": 7}, "call seed_all(7)"),
    ],
)
def test_what_will_not_run_as_meant_is_a_warning(content, expected):
    assert remarks(Severity.ERROR, **content) == []
    assert expected in remarks(Severity.WARNING, **content)[0]


@pytest.mark.parametrize(
    "content",
    [section("tensor", "L2", list=["conv"]), section("nan_check"), section("statistics", summary_mode=["max"])],
)
def test_a_setting_that_needs_an_npu_validates_with_a_note(saved, content):
    ran = run("config", "validate", saved({"dump_path": "dump", **content}))

    assert ran.status == 0
    assert "which is valid, but msprobe cannot record with it" in ran.stdout


KEYS = st.sampled_from(sorted({key for task in TASKS for key in Config(task=task).effective()[task]} | {"end", "x"}))
VALUES = st.recursive(
    st.sampled_from([None, True, -1, 0, 3, 1.5, float("nan"), 10**400, "", "a", "L0", "2-1", "md5", *TASKS]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@pytest.mark.slow
@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from(list(Config.model_fields)), VALUES, max_size=4))
def test_any_content_is_refused_with_words_or_gives_settings_that_are_valid_themselves(content):
    try:
        config = check_config({"dump_path": "dump", **content}, "config.json").require("config.json")
    except UserError as error:
        assert error.cause.startswith("config.json")
    else:
        assert check_config(config.effective(), "shown").require("shown").effective() == config.effective()


@pytest.mark.parametrize(
    ("name", "text", "status", "expected"),
    [
        ("a.json", '{"npu_path": "nowhere", "bench_path": "."}', 0, "nowhere does not exist here"),
        ("a.json", '{"npu_paht": "a", "bench_path": "."}', 2, 'did you mean "npu_path"?'),
        ("a.json", '{"task": "tensor", "exec_range": "1,2", "ids": ""}', 2, "ATB inference dump"),
        ("a.json", '{"task": "tensor", "data": {}}', 2, "is a dump"),
        ("a.json", '{"task": "tensor",}', 2, "line 1"),
        ("a.yaml", "version: 1\naccept: []", 0, "a policy"),
        ("a.yaml", "version: 1\ntolerance: []", 2, "tolerance"),
        ("a.yaml", "- {ms_api: Functional.tanh, pt_api: Torch.tanh}", 0, "an API mapping"),
        ("a.yaml", "- {ms_api: Functional.tanh}", 2, "pt_api"),
        ("a.yml", "up.Dense: fc.Linear", 0, "a cell mapping"),
        ("a.yaml", "Torch.add.0.forward.output.0: N/A", 0, "a data mapping"),
        ("a.yaml", "TopLayer: {block: mlp}", 0, "a layer mapping"),
        ("a.yaml", "api: [Distributed.all_reduce]", 0, "merge_result"),
    ],
)
def test_validate_knows_the_other_kinds_of_file(saved, name, text, status, expected):
    ran = run("config", "validate", saved(text, name))

    assert (ran.status, expected in ran.stdout) == (status, True), ran.stdout


def test_one_bad_file_among_several_decides_the_status_and_all_are_checked(saved, tmp_path):
    ran = run("config", "validate", tmp_path / "absent.json", saved({"dump_path": "dump"}))

    assert (ran.status, "config.json: valid" in ran.stdout) == (2, True)


@pytest.mark.parametrize("task", [task for task in EVERYDAY_KEYS if task != "acc_check"])
def test_each_sample_is_what_init_writes_and_is_valid(task):
    sample = SAMPLES / f"{task}.json"

    assert run("config", "init", "--task", task).stdout == sample.read_text()
    assert run("config", "validate", sample).status == 0
    jsonschema.validate(json.loads(sample.read_text()), json.loads(run("config", "schema").stdout))


def test_the_schema_refuses_a_misspelt_key():
    with pytest.raises(jsonschema.ValidationError, match="steps"):
        jsonschema.validate({"steps": [1]}, json.loads(run("config", "schema").stdout))


def test_init_replaces_no_file(saved):
    path = saved("mine")

    assert (run("config", "init", path).status, path.read_text()) == (2, "mine")


def test_show_gives_the_defaults_and_leaves_out_idle_sections(saved):
    shown = json.loads(run("config", "show", saved({"dump_path": "d", "step": [2, "1"], "tensor": {}})).stdout)

    assert (shown["level"], shown["step"], shown["statistics"]["data_mode"]) == ("L1", ["1-2"], ["all"])
    assert "tensor" not in shown


def test_diff_compares_meanings_not_spellings(saved):
    a, b = saved({"dump_path": "d", "step": [0, 1]}, "a.json"), saved({"dump_path": "d", "step": ["0-1"]}, "b.json")
    c = saved({"dump_path": "d", "step": [0, 1], "statistics": {"list": ["relu"]}}, "c.json")

    assert run("config", "diff", a, b)[:2] == (0, "no setting differs\n")
    assert run("config", "diff", a, c)[:2] == (1, 'statistics.list is [] against ["relu"]\n')
