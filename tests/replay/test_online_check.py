"""Two real processes on 127.0.0.1."""

import io
import json
import shutil
import signal
import socket
import struct
import subprocess

import pytest

pytest.importorskip("torch")

from command import MSPROBE, run
from recordings import run_script

from msprobe import UserError
from msprobe.capture.online.wire import Link, LinkError

TRAINING = """
    import contextlib, torch
    from faulty_kernels import Faulty
    from msprobe.pytorch import PrecisionDebugger

    debugger = PrecisionDebugger("client.json")
    for step in range(2):
        with debugger, Faulty("tanh") if step and "faulty" in sys.argv else contextlib.nullcontext():
            x = torch.randn(1500, 1500, requires_grad=True)  # more than one message holds
            torch.tanh(x[:9].bfloat16().exp()).sum().backward() if step else x.max()
        debugger.step()
        print("step", step, flush=True)
        while "pausing" in sys.argv and not __import__("os").path.exists("go"):
            __import__("time").sleep(0.05)
"""


@pytest.fixture(autouse=True)
def short_patience(monkeypatch):
    monkeypatch.setenv("MSPROBE_ONLINE_TIMEOUT", "8")


def certificates(folder):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder.mkdir()
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    commands = [f"req -x509 {key} -subj /CN=ca -addext keyUsage=keyCertSign -keyout ca.key -out ca.crt"]
    for side in ("client", "server"):
        commands += [f"req {key} -subj /CN={side} -keyout {side}.key -out {side}.csr"]
        commands += [f"x509 -req -in {side}.csr -CA ca.crt -CAkey ca.key -set_serial 2 -out {side}.crt"]
    for command in commands:
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    return str(folder)


@pytest.fixture
def transport(request, tmp_path):
    if request.param == "folder":
        (tmp_path / "shared").mkdir()
        yield {"nfs_path": str(tmp_path / "shared")}
        return
    with socket.socket() as holder:  # while it is bound and does not listen, only the checker can take its port
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        address = {"host": "127.0.0.1", "port": holder.getsockname()[1]}
        yield address | ({"tls_path": certificates(tmp_path / "tls")} if request.param == "tls" else {})


@pytest.fixture
def checker(transport, tmp_path):
    (tmp_path / "server.json").write_text(json.dumps({"task": "run_ut", "run_ut": {"is_online": True, **transport}}))
    command = [*MSPROBE, "run_ut", "-config", "server.json", "-o", "out"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert "waiting for calls" in process.stderr.readline()
        yield process
        process.kill()


def train(folder, transport, *words):
    config = {"task": "tensor", "dump_path": "dump", "tensor": {"online_run_ut": True, **transport}}
    (folder / "client.json").write_text(json.dumps(config))
    return run_script(folder, TRAINING, *words, wait=False)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["tcp", "tls", "folder"], indirect=True)
def test_the_checker_finds_the_senders_faulty_kernel(checker, transport, tmp_path):
    _, messages = train(tmp_path, transport, "faulty").communicate(timeout=60)
    screen, _ = checker.communicate(timeout=60)

    assert "found 0 wrong in 1 calls" in messages and "first Torch.tanh.0.forward" in messages
    assert checker.returncode == 1 and "rank 0, step 1: Torch.tanh.0.forward" in screen and "Incomplete" not in screen
    assert [path.name.split("_")[2::2] for path in sorted((tmp_path / "out").iterdir())] == [
        ["details", "rank0.csv"],
        ["result", "rank0.csv"],
    ]
    assert not [*tmp_path.glob("shared/*"), *tmp_path.glob("dump/**/*.pt")]


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["tls"], indirect=True)
def test_a_wrong_certificate_is_refused_and_the_right_one_still_gets_in(checker, transport, tmp_path):
    untrusted = certificates(tmp_path / "untrusted")
    shutil.copy(tmp_path / "tls/ca.crt", untrusted)

    steps, messages = train(tmp_path, transport | {"tls_path": untrusted}).communicate(timeout=60)
    train(tmp_path, transport).communicate(timeout=60)

    assert steps.count("step") == 2 and "the online check is incomplete" in messages
    assert "CERTIFICATE_VERIFY_FAILED" in checker.communicate(timeout=60)[1] and checker.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["tls", "folder"], indirect=True)
def test_a_killed_sender_makes_the_check_incomplete(checker, transport, tmp_path):
    with train(tmp_path, transport, "pausing") as training:
        assert training.stdout.readline() == "step 0\n"
        training.kill()

    assert "Incomplete rank 0" in checker.communicate(timeout=60)[0] and checker.returncode == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transport", "blow"),
    [("tls", signal.SIGKILL), ("tcp", signal.SIGSTOP), ("folder", signal.SIGKILL)],
    indirect=["transport"],
)
def test_the_training_outlives_its_checker(checker, transport, tmp_path, blow):
    training = train(tmp_path, transport, "pausing")
    assert training.stdout.readline() == "step 0\n"
    checker.send_signal(blow)
    (tmp_path / "go").touch()

    steps, messages = training.communicate(timeout=60)

    assert (training.returncode, steps) == (0, "step 1\n") and "the online check is incomplete" in messages
    (dump,) = tmp_path.glob("dump/step1/*/dump.json")
    assert "incomplete" in json.loads(dump.read_text())


def test_neither_side_starts_without_an_authority(configure, tmp_path):
    transport = {"host": "127.0.0.1", "port": 1, "tls_path": certificates(tmp_path / "tls")}
    (tmp_path / "tls/ca.crt").unlink()
    (tmp_path / "server.json").write_text(json.dumps({"task": "run_ut", "run_ut": {"is_online": True, **transport}}))

    ran = run("run_ut", "-config", tmp_path / "server.json", "-o", tmp_path / "out")

    assert ran.status == 2 and "has no ca.crt" in ran.stderr and "openssl req" in ran.stderr
    with pytest.raises(UserError, match=r"has no ca\.crt"):
        configure("tensor", online_run_ut=True, **transport)


def test_plain_tcp_off_the_loopback_address_gets_a_warning(configure, caplog):
    configure("tensor", online_run_ut=True, host="192.0.2.1", port=1)  # nothing connects before start()

    assert "NO ENCRYPTION" in caplog.text


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (b"msprobe1" + struct.pack("!II", 2**32 - 1, 0), "beyond the limit"),
        (b"msprobe1" + struct.pack("!II", 4, 0) + b"\x80\x04N.", "damaged"),
        (b"GET / HTTP/1.1\r\n\r\n", "another program"),
        (b"msprobe1" + struct.pack("!II", 9, 0) + b"{", "closed"),
    ],
)
def test_a_bad_message_is_refused(message, cause):
    with pytest.raises(LinkError, match=cause):
        Link(io.BytesIO(message), "the peer").receive()
