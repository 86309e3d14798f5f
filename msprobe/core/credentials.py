"""Masking passwords and tokens in settings, command lines, messages and lines of source.

A value is masked for its name (`--hf-token X`), for its shape (`hf_...`, `https://user:X@host`), or because it is also
the value of such a name, in the same settings or in the environment.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from msprobe.core.text import words

MASK = "<masked>"

_ALWAYS_SECRET = (
    r"pass(word|wd|phrase)|secret(?!ar)|credential|authorization|cookie|webhook|(api|access|auth)(key|token)"
)
# Language models have tokens and keys too, so these words count only beside an issuer, or at the end of a name.
_OFTEN_SECRET = words("token key pass pwd pw auth pat ak sk sig signature dsn creds")
_ISSUERS = words("api access auth hf hub huggingface wandb github gitlab private license session bearer refresh")
_OF_MODELS = words(
    "pad padding eos bos unk sep cls mask eod eot start end stop special sentinel think first last next new per by "
    "image images video audio vision input inputs output label labels prompt response answer question query text "
    "content message messages chosen rejected reward fn metadata tool tools data json sort group metric target source "
    "forward backward fusion single low high model teacher student thinking"
)
_TOKEN_SHAPES = (
    r"(?<![A-Za-z0-9])(?:(?:hf|api_org|gh[pousr]|npm|gsk|r8)_[A-Za-z0-9]{20,}|(?:github_pat|wandb_v1)_\w{20,}"
    r"|(?:sk|glpat|xox[abeprs]|xai|nvapi|pypi)-(?=[\w-]{0,200}[0-9A-Z])[\w-]{20,}|ms-[0-9a-f-]{36}"
    r"|A[KS]IA[0-9A-Z]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    r"|(?<=[Bb]earer )[\w.~+/=-]{8,}|(?<=Basic )(?=[a-z]*[A-Z0-9+/]\w*[A-Z0-9=])[A-Za-z0-9+/=]{8,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*|(?<=hooks\.slack\.com/services/)[\w/]+"
    r"|(?<=://)[^\s/:@'\"]{0,200}(?::[^\s'\"@]{0,200}(?:@[^\s/'\"@]{0,200}){0,8})?(?=@)"
    r"|(?<![^\s=,'\"])[\w.-]{1,200}:[^\s/:@'\"]{1,200}(?=@[\w-]+(?:\.[\w-]|:[0-9]+\b))"  # a URL without its scheme
    r"|(?:(?<=wandb login )|(?<=--relogin ))(?![-$])[^\s'\"]+"
)
_QUOTED = r"""\\"[^"]*?\\"|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
# `name=`, `"name": `, `["NAME"] = `, `name: str = ` or `--name `.
_NAMED = r"""(?<![\w.-])(?:(?P<name>[\w.-]{1,200})\\?["']?\]?(?:: str)?\s*[=:]\s*|(?P<flag>--[\w.-]{1,200})\s+(?!--))"""
_VALUE = rf"""{_QUOTED}|\[[^\]]*\]|\{{[^}}]*\}}|["']?(?:(?:Bearer|Basic) )?[^\s"'&]+"""


def is_credential(name: str, value: object) -> bool:
    """Say whether a setting looks like a credential. `pad_token_id` and `num_key_value_heads` do not."""
    if value is None or isinstance(value, bool) or str(value).lower() in ("", "true", "false", "none", "null"):
        return False
    parts, text = _words_of(name), str(value)
    if re.search(_ALWAYS_SECRET, "_".join(parts)):
        return True
    if re.fullmatch(r"[0-9a-f]{40}", text):  # a key of Weights & Biases, or a commit
        return not {"revision", "commit", "hash", "sha", "sha1", "checksum"}.intersection(parts)
    places = [place for place, part in enumerate(parts) if part.removesuffix("s") in _OFTEN_SECRET or part == "pass"]
    if not places:
        return False
    if _is_random(text) or any(place and parts[place - 1] in _ISSUERS for place in places):
        return True
    is_plain = re.fullmatch(r"-?[\d.]{1,7}|<[^<>]*>|\[[A-Z]+\]", text)  # a count, an id, `<eos>` or `[PAD]`
    return parts[-1] in _OFTEN_SECRET and not is_plain and not _OF_MODELS.intersection(parts[-2:-1])


def mask_text(text: str) -> str:
    """Mask the credentials in free text, such as a URL, JSON in a flag, or a message."""
    return re.sub(_TOKEN_SHAPES, MASK, _mask_named_values(text, _VALUE))


@lru_cache(maxsize=4096)
def mask_source(line: str) -> str:
    """Mask the credentials in the string literals of a line of Python. `key=k` stays, as it names a variable."""
    if '"' not in line and "'" not in line and "#" not in line:
        return line
    named = _mask_named_values(line, f"[bfr]?(?:{_QUOTED})")
    return re.sub(f"{_QUOTED}|#.*", lambda literal: mask_text(literal[0]), named)


def mask_command(command: Sequence[str]) -> list[str]:
    """Mask the credentials among the words of a command line."""
    named = list(_named_words(command))
    known = _known_secrets({str(place): {name: value} for place, (_, name, value) in enumerate(named)})
    return [lead + _mask_value(name, value, known) for lead, name, value in named]


def mask_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a tree of settings with the credentials masked."""
    known = _known_secrets(settings)
    return {_mask_value("", str(key), known): _mask_value(str(key), value, known) for key, value in settings.items()}


@lru_cache(maxsize=4096)
def _words_of(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))


def _is_random(text: str) -> bool:
    """Say whether the text is one long word in which letters and digits alternate, as in no name or path."""
    return bool(re.fullmatch(r"[\w+=-]{16,}", text)) and len(re.findall(r"[0-9][A-Za-z]", text)) >= 3


def _mask_named_values(text: str, value_pattern: str) -> str:
    kept: list[str] = []
    end = 0
    for named in re.finditer(_NAMED, text):
        value = named.start() >= end and re.compile(value_pattern).match(text, named.end(), named.end() + 8192)
        if value and is_credential(named["name"] or named["flag"], value[0].strip("\\\"',;})")):
            quote = value[0][-1] if value[0][-1] in "\"'" else ""
            kept += text[end : value.start()], f"{quote}{MASK}{quote}"
            end = value.end()
    return "".join(kept) + text[end:]


def _named_words(command: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """Split each word into the part that is no value, the name of its setting, and the value."""
    flag, is_first_value = "", False
    for word in command:
        assigned = re.fullmatch(r"([-+~]*[\w./-]+)=(.*)", word, re.DOTALL)
        if is_first_value and not word.startswith("--") and is_credential(flag, word):
            yield "", flag, word  # even if it holds a `=`, or begins with a dash
        elif word == "login" and not is_first_value:  # as in `wandb login KEY`
            flag, is_first_value = "token", True
            yield "", "", word
            continue
        elif assigned:
            flag = ""
            yield f"{assigned[1]}=", assigned[1], assigned[2]
        else:
            flag = word if re.fullmatch(r"--?[A-Za-z][\w.-]*", word) else "" if word.endswith(".py") else flag
            yield "", "" if word == flag else flag, word
        is_first_value = word == flag


def _mask_value(name: str, value: Any, known: Sequence[str]) -> Any:
    if isinstance(value, Mapping):
        names = {key: _name_of_entry(name, key, value) for key in value}
        return {_mask_value("", str(key), known): _mask_value(names[key], v, known) for key, v in value.items()}
    if isinstance(value, list | tuple):
        is_command = all(isinstance(item, str) for item in value) and any(item.startswith("--") for item in value)
        return [_mask_value(name, item, known) for item in (mask_command(value) if is_command else value)]
    if is_credential(name, value):
        return MASK
    if not isinstance(value, str):
        return value
    for secret in known:
        value = value.replace(secret, MASK)
    return mask_text(value)


def _name_of_entry(parent: str, key: object, entries: Mapping[Any, Any]) -> str:
    """Return an entry's dotted name. Kubernetes lists a variable as `{name: HF_TOKEN, value: ...}`."""
    return f"{parent}.{entries.get('name', key) if key == 'value' else key}"


def _known_secrets(settings: Mapping[str, Any]) -> list[str]:
    """List the credentials of the settings and the environment that no ordinary word or path could be taken for."""
    found = {
        value
        for name, value in (*_texts_in("", settings), *os.environ.items())
        if len(value) >= 8 and not value.isalpha() and not value.startswith("/") and is_credential(name, value)
    }
    return sorted(found, key=len, reverse=True)


def _texts_in(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _texts_in(f"{name}.{key}", item)
