"""Damaging a file at random: its bytes, its words, its JSON, or what its archive holds."""

import gzip
import io
import json
import re
import struct
import zipfile

NUMBERS = [0, 1, -1, 2, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, 2**63, 2**64, -(2**63), 10**400]
VALUES = [*NUMBERS, None, True, "", "x", "../x", "\0", "\ud800", "9" * 5000, 0.5, 1e308, float("nan"), float("inf")]
VALUES += [[], {}, [[]], [None], [-1], [2**40, 2**40], {"type": "slice"}, {"type": "torch.Tensor", "shape": [1]}]
WORDS = [*map(str, NUMBERS), "", "nan", "-inf", "1e999", "1e-999", "9" * 5000, '"', "\n", ",", "²", "[" * 3000, "*a"]
WORDS += ["$(" * 3000, "${" * 3000, "$((9**9**9))", "$((1/0))", "$((1<<99999999999))", "'", "`", "\\", "<<", "(", "}"]


def mutated(content, random):
    if zipfile.is_zipfile(io.BytesIO(content)) and random.random() < 0.7:
        return _in_archive(content, random)
    if content.startswith(b"\x1f\x8b") and random.random() < 0.7:
        return gzip.compress(mutated(gzip.decompress(content), random))
    if content[:1] in b"[{" and content and random.random() < 0.7:
        try:
            return json.dumps(_in_tree(json.loads(content), random)).encode()
        except ValueError:
            pass
    for _ in range(random.choice([1, 1, 1, 2, 5])):
        content = random.choice([_in_words, _in_bytes])(content, random)
    return content


def _in_bytes(content, random):
    at = random.randrange(min(len(content), random.choice([64, 512, 10**9])) + 1)
    other, width = random.randrange(len(content) + 1), random.choice([1, 2, 4, 8])
    number = struct.pack("<Q", random.choice(NUMBERS) % 2**64)[:width]
    return random.choice(
        [
            content[:at],
            content[:at] + content[at + random.randrange(1, 40) :],
            content[:at] + content[other : other + 40] + content[at:],
            content[:at] + number + content[at + width :],
            content[:at] + random.randbytes(1) + content[at + 1 :],
            content[:at] + b"\xff" * 9 + b"\x01" + content[at + 1 :],
        ]
    )


def _in_words(content, random):
    if not (words := list(re.finditer(random.choice([rb"[0-9][0-9.]*", rb"\w+", rb".+\n"]), content))):
        return content
    word = random.choice(words)
    other = random.choice([random.choice(WORDS).encode(), random.choice(words)[0]])
    return content[: word.start()] + other + content[word.end() :]


def _in_tree(tree, random):
    places, unvisited = [], [root := [tree]]
    while unvisited:
        holder = unvisited.pop()
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            if isinstance(holder[key], dict | list):
                unvisited.append(holder[key])
    (holder, key), (other_holder, other_key) = random.choice(places), random.choice(places)
    action = random.random()
    if action < 0.6 or holder is root:
        holder[key] = random.choice(VALUES)
    elif action < 0.75:
        holder[key] = json.loads(json.dumps(other_holder[other_key]))
    elif action < 0.9 or isinstance(holder, list):
        del holder[key]
    else:
        changed = _in_words(key.encode(), random).decode(errors="replace")
        holder[random.choice([changed, changed, f"{key}\ud800", f"{key}.{'9' * 5000}.x"])] = holder.pop(key)
    return root[0]


def _in_archive(content, random):
    written = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(written, "w") as new:
        victim = random.choices(old.infolist(), [9 if ".pkl" in name else 1 for name in old.namelist()])[0]
        for member in old.infolist():
            new.writestr(member, mutated(old.read(member), random) if member is victim else old.read(member))
    return written.getvalue()
