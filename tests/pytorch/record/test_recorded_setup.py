"""The set-up in dumps and monitored runs, and the credentials that must reach no output."""

import base64
import json
import re
import sys
import types
import zipfile
import zlib
from contextlib import suppress

import pytest
import torch
from command import compare, run
from torch import nn

import msprobe.pytorch
from msprobe.core.config_check import ConfigChecker
from msprobe.pytorch.record.setup import describe_setup

SECRET = "sesame"


def build(rate=0.1, decay=0.5, **config):
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    model.config = types.SimpleNamespace(**config)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 10, decay)


@pytest.fixture
def train(configure, tmp_path, monkeypatch):
    def train(name, arguments="", stops_early=False, scale=1.0, **settings):
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments.split()])
        model, optimizer, _scheduler = build(**settings)
        debugger = configure(name=name)
        for _ in range(2):
            debugger.start(model)
            (model(torch.ones(4)) * dict(x=scale, api_key="sesame-in-source")["x"]).sum().backward()  # noqa: C408
            if stops_early:
                debugger.stop()
            optimizer.step()
            debugger.step()
        return tmp_path / name

    return train


@pytest.mark.parametrize("stops_early", [False, True])
def test_the_settings_that_differ_stand_ahead_of_the_finding(train, tmp_path, stops_early):
    target = train("target", "--clip 1 --output-dir a", stops_early, rate=0.2, decay=0.9, eps=1e-5)
    bench = train("bench", "--clip 2 --output-dir b", stops_early, eps=1e-6)

    ran = compare(tmp_path, target, bench)

    assert ran.summary["settings"] == [
        "optimizer.group0.lr is 0.2 against 0.1",
        "optimizer.group0.initial_lr is 0.2 against 0.1",
        "optimizer.scheduler.gamma is 0.9 against 0.5",
        "model.config.eps is 1e-05 against 1e-06",
        "--clip is 1 against 2",
    ]
    assert ran.stdout.index("optimizer.group0.lr") < ran.stdout.index("Suspect")
    assert run("config", "diff", target, bench).stdout.splitlines()[:5] == ran.summary["settings"]


def test_settings_that_change_no_number_are_not_reported(train, tmp_path, monkeypatch):
    bench = train("bench", "--lr 1e-4 --output-dir a --master-port 1", _name_or_path="a")
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "3")
    target = train("target", "--lr 0.0001 --output-dir b --log-interval 5", _name_or_path="b")

    summary = compare(tmp_path, target, bench).summary

    assert (summary["verdict"], summary["settings"], run("config", "diff", target, bench).status) == ("pass", [], 0)


def test_a_damaged_setup_file_costs_only_a_note(train, tmp_path):
    target = train("target")
    next(target.rglob("setup.json")).write_text("{")

    ran = compare(tmp_path, target, train("bench"))

    assert ran.status == 0 and "the optimizer were not compared" in str(ran.summary["notes"])


def test_a_config_that_raises_does_not_stop_the_training():
    model, optimizer, _ = build(to_dict=lambda: 1 / 0)

    assert describe_setup([model], [optimizer]).keys() == {"version", "command", "environment", "optimizers"}


def test_the_scheduler_of_a_wrapped_optimizer_is_found():
    class Wrapper(torch.optim.Optimizer):  # as Accelerate's
        def __init__(self, optimizer):
            self.optimizer, self.param_groups = optimizer, optimizer.param_groups

    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1)
    _scheduler = torch.optim.lr_scheduler.StepLR(Wrapper(optimizer), 7)

    assert describe_setup([], [optimizer])["optimizers"][0]["scheduler"]["step_size"] == 7


def monitor(folder, rate):
    model, optimizer, _ = build(rate, hub_token=f"{SECRET}-in-config")
    with msprobe.pytorch.monitor(model, optimizer, folder):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    return folder


def test_two_monitored_runs(tmp_path):
    ran = run("config", "diff", monitor(tmp_path / "a", 0.1), monitor(tmp_path / "b", 0.2))

    assert ran.status == 1 and ran.stdout.startswith("optimizer.group0.lr is 0.1 against 0.2")


def contents_of(path):
    """Returns a file's bytes, with those of a zip file's members and of the packed data in a page."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return b"".join(map(archive.read, archive.namelist()))
    content = path.read_bytes()
    for packed in re.findall(rb"[A-Za-z0-9+/=]{100,}", content):
        with suppress(ValueError, zlib.error):
            content += zlib.decompress(base64.b64decode(packed), wbits=47)
    return content


@pytest.mark.slow
def test_planted_credentials_reach_no_output(train, tmp_path, monkeypatch):
    given, out = tmp_path / "given", tmp_path / "out"
    given.mkdir()
    monkeypatch.chdir(given)
    monkeypatch.setenv("HF_TOKEN", f"{SECRET}-in-environment")
    monkeypatch.setenv("UNREMARKABLE", f"{SECRET}-under-an-innocent-name")
    dumps = []
    for side in "12":
        secret = f"{SECRET}{side}"
        flags = (
            f"--hf-token {secret}a --api_key={secret}b WANDB_KEY={secret}c "
            f"--data https://me:{secret}d@example.org/{side} "
            f'--note hf_{secret * 4} --hub {{"login":{{"password":"{secret}e"}}}} --as {SECRET}-in-environment '
            f"--max_tokens {side}"
        )
        dumps.append(train(f"dump{side}", flags, scale=float(side), access_token=secret))
        (given / f"{side}.sh").write_text(f"export MY_SECRET={secret}\npython train.py {flags} --user $MY_SECRET")
        (given / f"{side}.yaml").write_text(f"hub: {{token: {secret}f}}\nurl: https://example.org/{side}?key={secret}g")
        (given / f"{side}.log").write_text(str({"actor_rollout_ref": {"wandb_key": secret, "lr": side}}))
        (given / f"{side}.txt").write_text(f"--- arguments ---\n  wandb_key ... {secret}\n--- end of arguments ---")
        with zipfile.ZipFile(f"{side}.zip", "w") as archive:  # as mindstudio-probe packs
            archive.writestr("env", json.dumps({"ANYTHING": secret}))
            archive.writestr("hyperparameters/hyperparameters_static.json", json.dumps({"hub-token": secret}))
            stack = [f'File t.py, line 1, in f, draw(token="{secret}")']
            archive.writestr("random/rank0.json", json.dumps({"torch.rand": [{"count": int(side), "stack": stack}]}))
        ConfigChecker(model := nn.Linear(1, 1), [f"{side}.sh", f"{side}.yaml"], out / f"{side}.zip")
        model(torch.ones(1))
        monitor(out / f"run{side}", float(side))
    for number, value in enumerate([f"!!int {SECRET}", f"*{SECRET}", f"!{SECRET}", f'"{SECRET}', f"{SECRET}: ["]):
        (given / f"bad{number}.yaml").write_text(f"password: {value}\n")

    printed = [
        run("compare", *dumps, "-o", out),
        run("compare", "-tp", dumps[0], "-gp", dumps[1], "-o", out),
        run("config", "diff", *dumps),
        run("config", "diff", out / "run1", out / "run2"),
        *(run("config", "diff", f"1.{kind}", f"2.{kind}") for kind in ("sh", "yaml", "log", "txt", "zip")),
        *(run("config", *action, bad) for bad in given.glob("bad*") for action in (["validate"], ["diff", "1.yaml"])),
        run("config_check", "-d", "1.sh", "1.yaml", "1.log", "-o", out / "static.zip"),
        run("config_check", "-c", out / "1.zip", out / "2.zip", "-o", out),
        run("config_check", "-c", "1.zip", "2.zip", "-o", out),
        run("config_check", "-vc", "1.log", "2.log", "-o", out),
        run("config_check", "-sc", "1.txt", "2.txt", "-o", out),
        run("config_check", "-vv", "1.yaml", "1.log", "-o", out),
        run("compare", *dumps, "--hf-token", SECRET),
        run("record", "-o", out / "recorded", "--", f"HF_TOKEN={SECRET}", "python", "train.py"),
    ]

    files = [path for folder in (out, *dumps) for path in folder.rglob("*") if path.is_file()]
    assert {".json", ".xlsx", ".csv", ".html", ".zip"} <= {path.suffix for path in files}
    assert [path for path in files if SECRET.encode() in contents_of(path)] == []
    assert [ran for ran in printed if SECRET in ran.stdout + ran.stderr or ran.status == 3] == []
    assert "--max_tokens is 1 against 2" in printed[0].stdout and "api_key=" in printed[0].stdout
