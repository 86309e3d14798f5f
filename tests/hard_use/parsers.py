"""Sound input for each parser. Each function writes it into the working folder, and returns what reads it."""

import contextlib
import gzip
import io
import json
import pickle
import pprint
import shutil
import struct
import sys
import textwrap
import zipfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
import ascend_builder as ascend
import profiles
from command import Ran, run
from dump_builder import DumpBuilder

from msprobe.capture.online.wire import Link, LinkError
from msprobe.cli import anomaly_processor
from msprobe.replay.online.received_step import ReceivedStep
from msprobe.replay.online.receiver import DAMAGED_MESSAGE_ERRORS

X = np.linspace(-1, 1, 120, dtype="f4").reshape(2, 3, 4, 5)
SCRIPT = r"""#!/bin/bash
#SBATCH --nodes=2
export HCCL_DETERMINISTIC=${DETERMINISTIC:-true} TP=2
ARGS=(--lr 1e-4 --tp "$TP" --batch $((TP * 4 + 1)))
ARGS+=("--name=${TP}_$(date +%s)" 'a b')
train() { local size=$1; shift; torchrun --nproc-per-node 8 train.py --size $size "${ARGS[@]}" "$@" 2>&1 | tee log; }
if [ "$TP" -gt 1 ]; then MORE="--sequence-parallel"; else MORE=""; fi
case $TP in 1|2) LAYERS=${#ARGS[@]} ;; *) LAYERS=${TP%.*} ;; esac
cat > ds.json <<EOF
{"zero": {"stage": $TP}}
EOF
for seed in 1 2; do train 7 $MORE \
  --seed $seed; done
srun bash -c "python eval.py data.files=[a,b] layers=$LAYERS"
"""


def commands(*lines):
    return lambda: [run(*line.split()) for line in lines]


def pt_files():
    import torch

    tensor = torch.from_numpy(X)
    torch.save(tensor.bfloat16().permute(3, 1, 0, 2)[1:], "view.pt")
    torch.save({"a": [torch.nn.Parameter(tensor), 2.5], "b": tensor.long().to_sparse()}, "nest.pt")
    torch.save(torch.quantize_per_tensor(tensor, 0.1, 3, torch.qint8), "quantised.pt")
    torch.save(tensor, "legacy.pt", _use_new_zipfile_serialization=False)
    return _compared_with_itself


def array_files():
    np.save("a.npy", np.asfortranarray(X))
    np.savez_compressed("b.npz", x=X, y=X.astype("i2"))
    header = json.dumps({"x": {"dtype": "F32", "shape": X.shape, "data_offsets": [0, X.nbytes]}}).encode()
    Path("c.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + X.tobytes())
    Path("d.bin").write_bytes(b"$Version=1.0\nformat=2\ndtype=0\ndims=2,3,4,5\n$End=1\n" + X.tobytes())
    return _compared_with_itself


def _compared_with_itself():
    return [run("compare", "-tp", ".", "-gp", ".", "-o", "../out")]


def ascend_dumps():
    half = X.astype("f2")
    tensors = [ascend.on_device(half, layout) for layout in ("NC1HWC0", "FRACTAL_NZ", "FRACTAL_Z")]
    for turn, form in enumerate(("binary", "protobuf", "nano")):
        ascend.write_dump(Path("device", ascend.dump_name("Mul", form, turn)), tensors[turn:][:1], tensors[:1], form)
    record = struct.pack("<6I14Q", 0x5A5A5A5A, 1, 1, 1, 0, 112, 1, 3, 0, 0, 65535, 65535, 16, 32, 4, 2, 8, 0, 0, 0)
    ascend.write_dump(Path("device", ascend.dump_name("Opdebug", "Node_OpDebug", 0)), [np.frombuffer(record, np.uint8)])
    return commands("convert -d device -f NCHW -out ../out", "overflow -d device -out ../out")


def ascend_graphs():
    nodes = [ascend.node("x", "Data"), ascend.node("cast", "TransData", ["x:0"], [])]
    origin = {"_datadump_origin_name": "relu", "origin_format": "NCHW"}
    ascend.write_graph(Path("graph.json"), [*nodes, ascend.node("mul", "Mul", ["cast:0"], ["mul", "relu"], [origin])])
    ascend.write_dump(Path("device", ascend.dump_name("Mul", "mul")), [ascend.on_device(X, "NC1HWC0")], [X])
    Path("truth").mkdir()
    np.save(f"truth/relu.0.{ascend.TIME}.npy", X)
    return commands("compare device truth -fr graph.json -o ../out")


def _write_dumps(mode):
    for side, factor in (("target", 3), ("bench", 2)):
        module, builder, y = "Module.fc.Linear.forward.0", DumpBuilder(Path(side), mode), X * np.float32(factor)
        builder.forward("Functional.linear.0.forward", [X, X], [y], {"bias": None}, parent=module, line="f(x)")
        builder.forward(module, [X], [y], parameters={"weight": X})
        builder.forward("Torch.topk.0.forward", [y, 2], [y[0], (y[0] * 9).astype("i8")], {"dim": -1})
        builder.forward("Torch.gt.0.forward", [y, 0.5], [y > 0.5])
        builder.backward("Functional.linear.0.backward", [y], [X, None])
        builder.gradients("Module.fc.Linear.parameters_grad.0", weight=y).save()
        for path in Path(side).rglob("*.npy") if side == "bench" else ():
            path.chmod(0o444)


def tensor_dumps():
    _write_dumps("tensor")
    return commands("compare target bench -o ../out", "overflow_check -i target -o ../out")


def statistics_dumps():
    _write_dumps("statistics")
    Path("input.json").write_text(
        json.dumps({"npu_path": "target", "bench_path": "bench", "is_print_compare_log": False})
    )
    return commands(
        "compare -i input.json -o ../out",
        "compare target bench -da -o ../out",
        "parse pk -f target/dump.json -n linear",
    )


def recorded_dumps():
    import torch

    from msprobe.pytorch import PrecisionDebugger

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Softmax(-1))
    for side in ("target", "bench"):
        with PrecisionDebugger(dump_path=side, level="mix").start(model, rank_id=0):
            model(torch.rand(2, 4)).sum().backward()
        PrecisionDebugger.close()
    return commands("compare target bench -o ../out")


def monitored_runs():
    for side in ("target", "bench"):
        shutil.copytree(Path(__file__).parents[1] / "surface/stored/steps-1", side)
    return commands("compare target bench -o ../out", "monitor target -o ../out")


def graph_dumps():
    header = (
        "Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape,Max Value,Min Value,Avg Value"
    )
    rows = [f'Mul,Default_Mul-op0,7,0,1000,{role},0,16,float32,"(4,2)",3.5,-1,0.25' for role in ("input", "output")]
    for side in ("target", "bench"):
        profiles.save(Path(side, "rank_0/Net/0/0/statistic.csv"), "\n".join([header, *rows, ""]))
    return commands("compare target bench -o ../out")


def pkl_files():
    records = [["add.1.forward.output", 1, [], "torch.float32", [2], [2.0, 1.0, 1.5]]]
    records += [["add.1.forward.stack_info", [["run.py", "9", "<module>", "net()"]]]]
    Path("lines.pkl").write_text("\n".join(map(json.dumps, records)))
    Path("real.pkl").write_bytes(pickle.dumps(records))
    return commands("parse pk -f lines.pkl -n add", "parse pk -f real.pkl -n add")


def profiler_files():
    calls = [(["aten::linear", "aten::mm"], {"MatMul1": 30, "hcom_allReduce__1_0": 9})]
    profiles.save(Path("a/gpu.trace.json.gz"), gzip.compress(json.dumps(profiles.gpu_trace(calls, 2)).encode()))
    profiles.save(Path("a/cpu.json"), profiles.nested(["aten::linear", "aten::mm"], 0, 50))
    profiles.save(Path("b/trace_view.json"), profiles.ascend_trace(calls))
    profiles.save(Path("c/kernel_details.csv"), profiles.kernel_details([(1, "Add1", "Add", "AI_CORE", 5, 1.5)] * 3))
    profiles.save(Path("d/op_statistic.csv"), "OP Type,Core Type,Count,Total Time(us)\nAdd,AI_CORE,3,4.5\n")
    return commands("profile summary . -o ../out", "profile diff a b --fail-on-slowdown 5 -o ../out")


def framework_files():
    graph = 'op_name:Default/Cast-op1 op_type:Cast input_id:0 input_format:NCHW input_data_type:40 input_shape:"2,3"\n'
    for kind, text in (("task_desc_info", "Default/Cast-op1 32 7 2\n"), ("graph_desc_info", graph), ("point", "1 x\n")):
        profiles.save(Path(f"JOB/Framework.host.vm.{kind}.0.slice_0"), text)
    log = b"".join(struct.pack("<B5xHQI44x", 16 + turn % 2, 7, 100 * turn, 2) for turn in range(4))
    profiles.save(Path("JOB/hwts.log.data.45.dev.profiler_default_tag.0.slice_0"), log)
    return commands("profile framework JOB -o ../out", "profile summary JOB")


def settings_files():
    _write_dumps("statistics")
    for path in [*Path("target").iterdir(), *Path("bench").iterdir()]:
        path.chmod(0o555)
    for name in ("policy.yaml", "tensor.json", "grad_probe.json"):
        Path(name).write_bytes((Path(__file__).parents[2] / "configs" / name).read_bytes())
    Path("am.yaml").write_text("- {ms_api: Torch.gt, pt_api: Torch.gt, ms_args: [0, 1], pt_args: [1, 0]}\n")
    Path("lm.yaml").write_text("TopLayer: &a {fc: fc}\nBlock: *a\n")
    comparing = "compare target bench --policy policy.yaml -am am.yaml -lm lm.yaml -o ../out"
    return commands(comparing, "config validate tensor.json grad_probe.json")


def result_tables():
    _write_dumps("statistics")
    for flags in ([], ["--xlsx"]):
        run("compare", "-tp", "target", "-gp", "bench", "-o", "results", *flags)
    for path in [*Path("target").iterdir(), *Path("bench").iterdir(), *Path("results").glob("*.html")]:
        path.chmod(0o555)
    return commands("gate results --junit ../out/junit.xml")


def gradient_files():
    for side in ("target", "bench"):
        profiles.save(Path(side, "rank0/grad_summary_0.csv"), 'param_name,max,min,norm,shape\nw,1.0,-1.0,2.5,"[4]"\n')
        Path(side, "rank0/step0").mkdir()
        np.save(f"{side}/rank0/step0/w.npy", X > 0)
    return commands("grad_compare target bench --no-plots -o ../out")


def monitor_tables():
    header = "vpp_stage,name,step,micro_step,norm,shape,dtype\n"
    for side in ("target", "bench"):
        for kind, name in (("actv", "fc.output"), ("grad_reduced", "fc.weight"), ("exp_avg", "fc.weight")):
            rows = "".join(f'0,{name},{step},0,2.5,"[4, 2]",torch.float32\n' for step in range(3))
            profiles.save(Path(side, f"Dec30_05-14-07-rank0-0/{kind}_0-2.csv"), header + rows)
    return commands("compare target bench -o ../out")


def monitor_alerts():
    numbers = dict.fromkeys(("rank", "step", "micro_step", "pp_stage", "vpp_stage", "call_id"), 1)
    alert = numbers | {"tag_name": "fc/rank0/actv", "message": "NaN", "group_mates": [0, 1]}
    profiles.save(Path("rank0/anomaly.json"), {"a": alert, "b": alert | {"step": 0}})

    def read():
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(stderr := io.StringIO()):
            return [Ran(anomaly_processor.main(["-d", ".", "-o", "../out"]), "", stderr.getvalue())]

    return read


def launch_scripts():
    Path("a.sh").write_text(SCRIPT)
    Path("b.sh").write_text(SCRIPT.replace("1e-4", "2e-4"))
    return commands("config diff a.sh b.sh", "config_check -d a.sh -o ../out/pack.zip")


def training_logs():
    config = {"actor_rollout_ref": {"lr": 1e-4, "sizes": [1, (2, 3)], "path": "a b"}, "data": {"shuffle": None}}
    lines = ["--- arguments ---", "  lr ...... 0.0001", "  sizes ... [1, 2]", "--- end of arguments ---"]
    for side in "ab":
        Path(f"{side}.log").write_text(textwrap.indent(pprint.pformat(config, width=30), "(TaskRunner pid=1) "))
        Path(f"{side}.txt").write_text("".join(f"[default0]:{line}\n" for line in lines))
    Path("rules.yaml").write_text("base: &base {lr: 1e-4, when: 2024-01-01}\ndata:\n  <<: *base\n  shuffle: [true]\n")
    Path("config.json").write_text(json.dumps(config))
    checks = ("-vc a.log b.log", "-sc a.txt b.txt", "-vv rules.yaml a.log")
    diffs = ("a.log b.txt", "rules.yaml config.json")
    return commands(*(f"config_check {own} -o ../out" for own in checks), *(f"config diff {own}" for own in diffs))


def packs():
    tensor = {"max": 1.0, "min": -2.0, "mean": 0.5, "norm": 3.0}
    members = {
        "env": {"HCCL_DETERMINISTIC": "true"},
        "weights/step0/rank0/weight.json": {"w": tensor},
        "data/step0/rank0/input.json": {"args": {"0": tensor}, "kwargs": {}},
        "hyperparameters/hyperparameters_static.json": {"a": {"description": "duplicate_value", "values": [1, 2]}},
        "random/rank0.json": {"torch.rand": [{"count": 2, "stack": ["File t.py, line 1, in f, rand(1)"]}]},
    }
    with zipfile.ZipFile("original.zip", "w") as archive:
        archive.writestr("pip", "torch=2.1.0\n")
        for name, content in members.items():
            archive.writestr(name, json.dumps(content))
    shutil.copy("original.zip", "other.zip")
    profiles.save(Path("a.sh"), SCRIPT).chmod(0o444)
    run("config_check", "-d", "a.sh", "-o", "own.zip")
    checks = (f"config_check -c original.zip {name} -o ../out" for name in ("other.zip", "own.zip"))
    return commands(*checks, "config diff own.zip other.zip")


def checkpoints():
    import saved_models as saved

    weights = {name: own for name, own in saved.llama().items() if "layers" not in name or "layers.0" in name}
    saved.save_safetensors(Path("plain"), weights).chmod(0o444)
    saved.save_shards(Path("shards"), weights)
    saved.save_distributed(Path("distributed"), {"model": weights})
    Path("names.yaml").write_text("version: 1\nnames: {wo: o_proj, body: }\nfused: {wqkv: [q_proj, k_proj, v_proj]}\n")
    return commands("compare shards distributed --module_names names.yaml -o ../out")


def megatron_checkpoints():
    import saved_models as saved

    saved.save_ranks(Path("ranks"), saved.as_megatron(saved.llama()), tp=2, pp=2)
    saved.save_torch_dist(Path("dist"), saved.llama())
    return commands("compare ranks dist -o ../out")


def parallel_runs():
    return _recorded_case("tp2_pp2")


def served_requests():
    return _recorded_case("server")


def _recorded_case(name):
    from layouts.cases import CASES
    from layouts.scoring import record_cases

    record_cases([name], Path.cwd(), ["statistics"], "L0")
    target, bench = (Path(job.name, "statistics-L0") for job in (CASES[name].target, CASES[name].bench))
    return commands(f"compare {target} {bench} -o ../out")


def online_messages():
    link = Link(stream := io.BytesIO(), "a peer")
    leaf = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [4], "sent_as": 1}
    link.send({"kind": "step", "number": 0, "environment": {}})
    link.send({"kind": "tensor", "number": 1, "dtype": "torch.float32", "shape": [4], "size": 16})
    link.send({"kind": "bytes"}, bytes(16))
    link.send({"kind": "record", "name": "Torch.tanh.0.forward", "record": {"input_args": [leaf], "output": [leaf]}})
    link.send({"kind": "end"})
    Path("stream").write_bytes(stream.getvalue())

    def receive():
        Path("../out").mkdir()
        link, step = Link(io.BytesIO(Path("stream").read_bytes()), "a peer"), None
        try:
            (step := ReceivedStep(link.receive()[0], Path("../out"))).fill(link)
        except (LinkError, OSError, *DAMAGED_MESSAGE_ERRORS):  # as the receiver does
            pass
        if step:
            step.calls()
        return []

    return receive


NEEDING_PYTORCH = [pt_files, recorded_dumps]
PARSERS = [*NEEDING_PYTORCH, array_files, ascend_dumps, ascend_graphs, tensor_dumps, statistics_dumps, graph_dumps]
PARSERS += [pkl_files, profiler_files, framework_files, settings_files, result_tables, gradient_files, online_messages]
PARSERS += [monitor_tables, monitored_runs, monitor_alerts, launch_scripts, training_logs, packs]
SLOW_PARSERS = [checkpoints, megatron_checkpoints, parallel_runs, served_requests]  # these need PyTorch too
