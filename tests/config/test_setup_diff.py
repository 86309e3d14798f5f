"""`msprobe config diff` on the files that set a training up."""

import json
import pprint

import pytest
from command import run

from msprobe.core.text import words


@pytest.fixture
def diff(tmp_path):
    """Compares two texts, and returns the lines of the differences."""

    def diff(a, b, suffix=".sh", other_suffix=None):
        paths = tmp_path / f"a{suffix}", tmp_path / f"b{other_suffix or suffix}"
        for path, text in zip(paths, (a, b), strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        ran = run("config", "diff", *paths)
        lines = [line for line in ran.stdout.splitlines() if not line.startswith(("note: ", "no "))]
        assert ran.status == bool(lines), ran.stderr
        return lines

    return diff


@pytest.mark.parametrize(
    ("a", "b", "said"),
    [
        ("--min-lr=1e-6", "--min-lr=1e-5", ["--min-lr is 1e-6 against 1e-5"]),
        ("--beta1 0.9", "--beta2 0.9", ["--beta1 is 0.9 against not set", "--beta2 is not set against 0.9"]),
        ("--bf16", "--fp16", ["--bf16 is true against not set", "--fp16 is not set against true"]),
        ("--bf16", "--fp32", ["--bf16 is true against not set", "--fp32 is not set against true"]),
        ("--lr 1", "--learning-rate 2", ["--lr is 1 against 2 (--learning-rate)"]),
        ("--shift -1", "--shift -2", ["--shift is -1 against -2"]),
        ("actor.lr=1 +critic.lr=2", "actor.lr=1 critic.lr=3", ["critic.lr is 2 against 3"]),
        ("""--x '{"a": {"b": 1}}'""", """--x '{"a":{"b":2}}'""", ["--x.a.b is 1 against 2"]),
        ("--device cuda:0", "--device npu:0", ['--device is "cuda:0" against "npu:0"']),
        ("--data a --data b", "--data b", ['--data is ["a", "b"] against "b"']),
        ("config/a.py", "config/b.py", ['argument 1 is "config/a.py" against "config/b.py"']),
        ("--position-embedding-type none", "", ['--position-embedding-type is "none" against not set']),
    ],
)
def test_arguments_that_differ(diff, a, b, said):
    assert diff(f"python train.py {a}", f"python train.py {b}") == said


def test_the_script_is_no_value_of_its_launchers_switch(diff):
    assert diff("torchrun --standalone npu.py --lr 1", "torchrun --standalone gpu.py --lr 1") == []


def test_the_model_of_a_server_is_no_output_folder(diff):
    assert diff("vllm serve org/small", "vllm serve org/large") == ['--model is "org/small" against "org/large"']


def test_a_folder_without_a_flag_is_shown_in_a_note(diff, tmp_path):
    assert diff("python train.py runs/npu", "python train.py runs/gpu") == []
    assert '"runs/npu" against "runs/gpu"' in run("config", "diff", tmp_path / "a.sh", tmp_path / "b.sh").stdout


@pytest.mark.parametrize(
    "name",
    sorted(
        words(
            "max_tokens pad_token_id num_key_value_heads tokenizer-model per_device_train_batch_size lora_rank "
            "gray_scale log_prob_micro_batch_size output_size modules_to_save init_method log_scaling_alpha "
            "kv_cache_dtype model_name data-path load "
            "seed"
        )
    ),
)
def test_a_setting_that_only_sounds_harmless_is_compared(diff, name):
    assert diff(f"python t.py --{name} 1", f"python t.py --{name} 2") == [f"--{name} is 1 against 2"]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("--lr 1e-4 --steps 1000", "--steps 1e3 --learning_rate=0.0001"),
        ("--bf16 --dtype bf16 --betas 0.9 0.95", "--bf16 True --dtype bfloat16 --betas=[0.9,0.95]"),
        ("--output_dir a --save a --log-interval 1 --run_name a", "--output_dir b --log-interval 9 --run_name b"),
        ("--master_port 1 --device cuda:0 --local-rank 0 --gpu 0", "--master_port 2 --device cuda:3 --gpu 3"),
        ("--wandb-project a trainer.experiment_name=a --hf-token a", "--tensorboard-dir b --profile"),
        ("runs/npu", "runs/gpu"),
        ("--backend hccl --data ./data/a/ --targets q,v", "--backend nccl --data data/a --targets q v"),
        ("--plot_loss --dataloader_pin_memory --max_restarts 3", "--tee 3"),
    ],
)
def test_spellings_and_harmless_settings_are_no_difference(diff, a, b):
    assert diff(f"python train_npu.py {a}", f"python3 -u train_gpu.py {b}") == []


SCRIPT = """#!/bin/bash
# it's the launch script
export CUDA_VISIBLE_DEVICES=0,1 HCCL_DETERMINISTIC=false
GPUS=2; NODES=${NODES:-2}
LOG=logs/$(date +"%m %d").log
cat <<EOF > notes.txt
don't read this
EOF
MODEL="--layers 2 \\
    --heads $((GPUS * $NODES))"
OPTIONS=(
    --lr 1e-4  # the rate
    --name 'two words'
)
OPTIONS+=(--bf16)
if [ ! -d "$LOG" ]; then mkdir -p logs; fi
torchrun --nproc_per_node $GPUS train.py $MODEL "${OPTIONS[@]}" \\
    --seed=7 2>&1 | tee $LOG
"""
PLAIN = "torchrun --nproc-per-node=2 train.py --layers 2 --heads 4 --lr 0.0001 --name 'two words' --bf16 --seed 7"


@pytest.mark.parametrize(
    "saved",
    [SCRIPT, SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"), SCRIPT.encode("utf-16"), SCRIPT.encode() + b"#\xd6"],
)
def test_a_script_is_read_as_a_shell_would(diff, saved):
    assert diff(saved, PLAIN) == []


@pytest.mark.parametrize(
    "script",
    [
        "python3 -u -m torch.distributed.run t.py --lr {}",
        "python -m pip install --upgrade torch\npython t.py --lr {}",
        "llamafactory-cli train --lr {}",
        ': "${{LR:={}}}"\npython t.py --lr $LR',
        "die() {{ echo $1; }}\ntrain() {{\n python t.py --lr $1\n}}\ndie {0}\ntrain {0}",
        'function train {{ python t.py "$@" || train; }}\ntrain --lr {}',
        "train() {{ python t.py --lr {}; }}\n$TASK",
        "$PYTHON t.py --lr {}",
        "N={}\nlet LR=N*1\npython t.py --lr $LR",
        "declare -i LR={}\npython t.py --lr $LR",
        'CMD="python t.py --lr {}"\necho $CMD\neval $CMD',
        'CMD="python t.py --lr {}"\nsrun --jobid 5 bash -c "$CMD"',
        'docker run --rm image /bin/bash -lc "cd work && python t.py --lr {}"',
        "export HCCL_DETERMINISTIC=true\nunset HCCL_DETERMINISTIC\npython t.py --lr {}",
    ],
)
def test_each_way_to_start_a_training_gives_its_arguments_and_no_others(diff, script):
    assert diff(script.format(1), "python t.py --lr 2") == ["--lr is 1 against 2"]


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ("NPROC_PER_NODE=VALUE swift sft", "$NPROC_PER_NODE"),
        ("A=VALUE\n[ $A = 1 ] && B=--flash\npython t.py $B", "$A"),
        ("mpirun -np VALUE python t.py", "-np"),
        ('N=VALUE\ncat <<END > ds.json\n{"zero": {"stage": $N}}\nEND\ndeepspeed t.py', "here-document 1.zero.stage"),
        (
            """ray job submit --runtime-env-json='{"env_vars": {"NCCL_ALGO": "VALUE"}}' -- python t.py""",
            "environment.NCCL_ALGO",
        ),
        ("docker run -e NCCL_ALGO=VALUE image bash -c 'python t.py'", "environment.NCCL_ALGO"),
    ],
)
def test_a_setting_that_is_no_argument_of_the_training_is_compared(diff, script, name):
    assert diff(script.replace("VALUE", "1"), script.replace("VALUE", "2")) == [f"{name} is 1 against 2"]


@pytest.mark.parametrize("expression", ["$(expr $N + 1)", "${N##*/}", "$((N % 3))"])
def test_a_variable_shows_in_an_expression_that_is_not_computed(diff, expression):
    assert len(diff(*(f"N={number}\npython t.py --size {expression}" for number in (1, 2)))) == 1


def test_a_variable_of_a_branch_is_masked_if_it_is_given_as_a_credential(diff):
    script = "if [ -f x ]; then\n K=plantedword\nfi\npython t.py --token $K --lr 1"

    assert diff(script, "python t.py --lr 2") == ["--lr is 1 against 2"]


def test_a_variable_that_chooses_a_branch_is_compared(diff):
    script = "SIZE={}\nif [ $SIZE = 7B ]; then\n N=32\nelse\n N=40\nfi\npython train.py --layers $N"

    assert diff(script.format("7B"), script.format("13B")) == ['$SIZE is "7B" against "13B"']


def test_an_exported_variable_pairs_with_that_of_the_other_device(diff):
    a, b = "export HCCL_DETERMINISTIC=true\npython t.py", "NCCL_DETERMINISTIC={} python t.py"

    assert diff(a, b.format("True")) == [] and len(diff(a, b.format("False"))) == 1


def test_yaml_keys_pair_by_their_whole_names(diff):
    text = "actor: {{clip: {}}}\ncritic: {{clip: 0.5}}\nlr: {}\nmodel: !!python/object:net.Net {{width: !ref <w>}}"

    assert diff(text.format(1, "1e-4"), text.format(2, "0.0001"), ".yaml") == ["actor.clip is 1 against 2"]


def test_a_yaml_file_is_compared_with_a_script(diff):
    assert diff("optim: {lr: 1e-4}", "python t.py --lr 2e-4", ".yaml", ".sh") == [
        "optim.lr is 0.0001 against 2e-4 (--lr)"
    ]


def test_the_json_of_transformers_and_deepspeed(diff):
    def config(stage, version):
        return json.dumps({"zero": {"stage": stage}, "transformers_version": version, "steps_per_print": stage})

    assert diff(config(2, "4.1"), config(3, "4.2"), ".json") == ["zero.stage is 2 against 3"]


def test_msprobes_own_config_may_have_any_name(diff):
    a, b = (json.dumps({"dump_path": "d", **more}, indent=1) for more in ({"level": "L0"}, {"task": "statistics"}))

    assert diff(a, b, ".json", ".json.bak") == ['level is "L0" against "L1"']


def verl_log(rate):
    config = {"actor_rollout_ref": {"lr": rate, "clip": float("inf"), "dtype": object(), "text": "a {word " * 20}}
    lines = [f"\x1b[36m(TaskRunner pid={id(rate)})\x1b[0m {line}" for line in pprint.pformat(config).splitlines()]
    lines.insert(2, "(Worker pid=7)   loading {")
    return "\n".join(["{'actor_rollout_ref': {'lr': 0}}", *lines, "step 1"])


def megatron_log(value):
    lines = ["------ arguments ------", "  dtype ...... torch.bfloat16", f"  {'x' * 48}  {value}", "  none ... None"]
    return "".join(f"[default0]:{line}\n" for line in [*lines, "------ end of arguments ------"])


def test_the_logs_of_verl_and_megatron(diff):
    assert diff(verl_log(1e-6), verl_log(2e-6), ".log") == ["actor_rollout_ref.lr is 1e-06 against 2e-06"]
    assert diff(megatron_log(1), megatron_log(2), ".txt") == [f"{'x' * 48} is 1 against 2"]


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.sh", "echo hello", "has no command that starts python"),
        ("a.sh", 'ARGS="--lr 1\npython t.py', "line 1: a quote or a bracket is not closed"),
        ("a.sh", "A=aaaaaaaa\n" + "A=$A$A\n" * 40, "more than a million"),
        ("a.sh", "A='eval $A'\neval $A", "check the script"),
        ("a.log", "step 1", "holds neither"),
        ("a.log", verl_log(1).rpartition("'lr'")[0], "cut off"),
        ("a.log", megatron_log(1).rpartition("[")[0], "cut off"),
        ("a.yaml", "", "holds no settings"),
        ("a.zip", "text", "is no zip file"),
        ("setup.json", '{"version": 2}', "has version 2"),
    ],
    ids=range(10),
)
def test_a_file_without_readable_settings_is_never_called_equal(tmp_path, name, text, said):
    (tmp_path / name).write_text(text)

    ran = run("config", "diff", tmp_path / name, tmp_path / name)

    assert ran.status == 2 and said in ran.stderr
