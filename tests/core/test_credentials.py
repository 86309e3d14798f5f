"""What is masked, and what must stay visible."""

import pytest

from msprobe.core.credentials import MASK, mask_command, mask_settings, mask_source, mask_text
from msprobe.core.text import words

SECRET = "plantedword"
# Put together here, so that no scanner takes this file for a leak.
SHAPES = [
    "hf" + "_" + "aB" * 17,
    "sk" + "-proj-" + "aB3" * 12,
    "gh" + "p_" + "x1" * 18,
    "AK" + "IA" + "Q7" * 8,
    "ey" + "JhbGciOiJI.eyJzdWIiOiIx.c2ln",
    "0123456789abcdef" * 2 + "01234567",
]


@pytest.mark.parametrize(
    "name",
    sorted(
        words(
            "HF_TOKEN hub-token api_key apiKey wandb_key KEY token PGPASSWORD db.passwd client_secret "
            "AWS_ACCESS_KEY_ID hf_token_write use_auth_token obs_sk swanlab_key credentials.user Authorization "
            "api-keys db_pass"
        )
    ),
)
def test_a_credential_is_masked_by_its_name(name):
    command = [f"--{name}", SECRET, f"--{name}={SECRET}", f"{name}={SECRET}", f"+a.{name}={SECRET}"]

    assert SECRET not in str(
        [mask_command(command), mask_settings({"a": {name: [SECRET]}}), mask_text(" ".join(command))]
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tokenizer-model", "/models/llama3/tokenizer.model"),
        ("tokenizer_type", "Llama2Tokenizer"),
        ("max_tokens", "2048"),
        ("train_tokens", "300000000000"),
        ("pad_token_id", "151643"),
        ("num_key_value_heads", "8"),
        ("eos_token", "</s>"),
        ("stop_token", "END"),
        ("add_bos_token", "true"),
        ("moe_token_dispatcher_type", "alltoall"),
        ("ppo_max_token_len_per_gpu", "16384"),
        ("prompt_key", "question"),
        ("json-keys", "text"),
        ("loss_agg_mode", "token-mean"),
        ("image", "torch:2.1@sha256:0a1b"),
        ("revision", SHAPES[-1]),
        ("url", "https://example.org/a@b?page=2"),
    ],
)
def test_the_tokens_and_keys_of_a_model_stay(name, value):
    command = [f"--{name}", value, f"{name}={value}"]

    assert (mask_command(command), mask_settings({name: value})) == (command, {name: value})


@pytest.mark.parametrize("token", SHAPES)
def test_a_well_known_shape_is_masked_under_any_name(token):
    assert mask_settings({"note": token}) == {"note": MASK} and mask_command([token]) == [MASK]


@pytest.mark.parametrize(
    "text",
    [
        f"https://user:{SECRET}@example.org/data",
        f"https://{SECRET}@example.org/repo.git",
        f"postgres://user:a/b@{SECRET}@example.org/db",
        f"https://example.org/data?page=2&sig={SECRET}&x=1",
        f'{{"hub": {{"token": "two {SECRET}"}}, "lr": 1}}',
        f'{{\\"password\\": \\"{SECRET}\\"}}',
        f"{{'api_keys': ['a', '{SECRET}']}}",
        f"Authorization: Bearer {SECRET}",
        f"a=1,password={SECRET}",
        f"user:{SECRET}@proxy.example.org:8080",
        f"cd work\nwandb login {SECRET}\npython train.py",
    ],
)
def test_a_credential_inside_a_value_is_masked(text):
    assert SECRET not in str([mask_command(["--extra", text]), mask_command([f"--extra={text}"])])


def test_a_credential_is_masked_by_a_name_that_stands_beside_it():
    listed = {"env": [{"name": "HF_TOKEN", "value": SECRET}, {"name": "SEED", "value": "7"}]}

    assert [entry["value"] for entry in mask_settings(listed)["env"]] == [MASK, "7"]
    assert mask_command(["wandb", "login", SECRET]) == ["wandb", "login", MASK]


def test_a_credential_of_the_environment_is_masked_wherever_it_stands(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", f"{SECRET}-1")

    assert mask_command(["--login", f"{SECRET}-1"]) == ["--login", MASK]


@pytest.mark.parametrize(
    "line",
    [
        f'model = load("name", token="{SECRET}")',
        f"os.environ['HF_TOKEN'] = '{SECRET}'",
        f'API_KEY: str = "{SECRET}"',
        f'fetch("https://me:{SECRET}@example.org")',
        f'os.system("login --token {SECRET}")',
        f"run()  # password: {SECRET}",
    ],
)
def test_a_literal_in_a_line_of_source_is_masked(line):
    assert SECRET not in mask_source(line)


def test_variables_in_a_line_of_source_stay():
    line = 'next_token = attend(query=q, key=k, token=batch["token"], mode="causal")'

    assert mask_source(line) == line
