"""Splitting a shell script into commands, and putting its variables into their words. Nothing is run."""

import ast
import operator
import re
from collections.abc import Iterator, Mapping

Variables = Mapping[str, list[str]]  # the items of each array, or the one value of any other variable

_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_BRACES = r"\$\{(?:[^{}]|\{[^{}]*\})*\}"
_DOUBLE_QUOTED = rf'"(?:[^"\\$]|\\.|\${_PARENTHESES}|\$(?!\())*"'
_WORD = rf"""(?:'[^']*'|{_DOUBLE_QUOTED}|\${_PARENTHESES}|{_BRACES}|`[^`]*`|\\.|\$(?![({{])|[^\s'"`\\$;&|()<>])+"""
_TOKEN = re.compile(
    rf"(?P<skip>[^\S\n]+|\\\n|#[^\n]*|(?:\d?(?:>>?|<+)&?|&>>?)[^\S\n]*(?:{_WORD}|{_PARENTHESES})?)"
    rf"|(?P<array>\w+\+?=\()|(?P<word>{_WORD})|(?P<end>[\n;&|()])|.",
    re.DOTALL,
)
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-?\s*['"]?(\w+)['"]?([^\n]*\n)(.*?)^\s*\1$""", re.DOTALL | re.MULTILINE)
_VARIABLE = re.compile(rf"\\.|\${_PARENTHESES}|{_BRACES}|\$\w+|\$[@*]", re.DOTALL)
_PART = re.compile(rf"""'[^']*'|{_DOUBLE_QUOTED}|{_VARIABLE.pattern}|[^'"\\$]+|.""", re.DOTALL)
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv}
_BREAK = "\0"  # between two words of an expansion
_MAX_EXPANSION = 1 << 20


class ShellError(ValueError):
    """The script is not one that a shell would run."""


def split_commands(script: str) -> Iterator[list[str]]:
    """Yield the words of each command as typed, without comments and redirections. An array begins with `NAME=(`."""
    script = _HERE_DOCUMENT.sub(lambda found: found[2] + "\n" * (found[0].count("\n") - 1), script)
    words: list[str] = []
    is_in_array = False
    for token in _TOKEN.finditer(f"{script}\n"):
        if token.lastgroup is None:
            line = script.count("\n", 0, token.start()) + 1
            raise ShellError(f"line {line}: a quote or a bracket is not closed")
        if token.lastgroup in ("word", "array"):
            words.append(token[0])
            is_in_array |= token.lastgroup == "array"
        elif token.lastgroup == "end" and words and not (is_in_array and token[0] == "\n"):
            yield words
            words, is_in_array = [], False
    if is_in_array:
        raise ShellError("an array is not closed")


def here_documents(script: str) -> list[str]:
    """Return the text between each `<<END` and its `END`."""
    return [found[3] for found in _HERE_DOCUMENT.finditer(script)]


def expand_word(word: str, variables: Variables) -> list[str]:
    """Return the words that a shell would make of one. What only a run can tell, such as `$(date)`, stays as text."""
    parts = []
    for part in _PART.findall(word):
        if part[0] == "'":
            parts.append(part[1:-1])
        elif part[0] == '"':
            parts.append(_put_in(part[1:-1], variables))
        elif part[0] in "$\\" and len(part) > 1:
            value = _value_of(part, variables)
            parts.append(value if part.startswith(("\\", "$(")) else re.sub(r"\s+", _BREAK, value))
        else:
            parts.append(part)
    _refuse_too_long(sum(map(len, parts)))
    return [each for each in "".join(parts).split(_BREAK) if each or word in ('""', "''")]


def expand_value(text: str, variables: Variables) -> str:
    """Return the right side of an assignment, which a shell does not split into words."""
    return " ".join(expand_word(text, variables))


def expand_text(text: str, variables: Variables) -> str:
    """Return a here-document with its variables put in. Its quotes stay."""
    return _put_in(text, variables).replace(_BREAK, " ")


def _put_in(text: str, variables: Variables) -> str:
    length = len(text)

    def value_of(found: re.Match[str]) -> str:
        nonlocal length
        value = _value_of(found[0], variables)
        length += len(value)
        _refuse_too_long(length)
        return value

    return _VARIABLE.sub(value_of, text)


def _refuse_too_long(length: int) -> None:
    if length > _MAX_EXPANSION:
        raise ShellError("its variables expand to more than a million characters")


def _value_of(expression: str, variables: Variables) -> str:
    if expression[0] == "\\":
        return expression[1:].strip("\n")
    if expression.startswith("$(("):
        formula = expand_value(expression[3:-2], variables)
        formula = re.sub(r"[A-Za-z_]\w*", lambda name: "".join(variables.get(name[0], name[0]))[:200], formula[:200])
        return _computed(formula) or f"$(({formula}))"
    if expression.startswith("$("):  # with its variables put in, so that a change in one of them shows
        return f"$({expand_text(expression[2:-1], variables)})"
    if expression in ("$@", "$*", "${@}"):
        return _BREAK.join(variables.get("@", []))
    named = re.fullmatch(r"\$\{?(\w+)(\[[@*]\])?(?::?[-=](.*))?\}?", expression.removesuffix("}"), re.DOTALL)
    if named and variables.get(named[1], [""]) != [""]:
        return _BREAK.join(variables[named[1]])[: _MAX_EXPANSION + 1]
    if named and named[3] is not None:
        return expand_value(named[3], variables)
    if named:
        return "" if named[1] in variables else f"${named[1]}"
    return re.sub(r"\w+", lambda name: " ".join(variables.get(name[0], [name[0]])), expression, count=1)  # `${A##*/}`


def _computed(formula: str) -> str | None:
    """Return the result of `$((formula))`, if it has only the four basic operations on known numbers."""

    def value_of(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return int(_OPERATORS[type(node.op)](value_of(node.left), value_of(node.right)))
        return int(ast.unparse(node))

    try:
        return str(value_of(ast.parse(formula.strip(), mode="eval").body))
    except (SyntaxError, ValueError, LookupError, ZeroDivisionError):
        return None
