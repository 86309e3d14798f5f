"""Refusing a misspelt key or value, with a guess at the one that was meant."""

import difflib
from collections.abc import Collection, Iterable

from msprobe.core.errors import UserError


def closest(word: object, choices: Collection[str]) -> str | None:
    """Return the choice that is most like `word`, or None if none is close or two are equally close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(word)[:100].strip().lower(), by_lower_case, n=2)
    # `L3` is as near to `L0` as to `L1`, and a guess between equals would mislead.
    likeness = [difflib.SequenceMatcher(None, str(word)[:100].lower(), match).ratio() for match in close]
    return by_lower_case[close[0]] if close and len(set(likeness)) == len(close) else None


def require_known_keys(keys: Iterable[object], known: Collection[str], where: str) -> None:
    for key in keys:
        if key not in known:
            close = closest(key, known)
            remedy = f'did you mean "{close}"?' if close else f"use only these keys: {', '.join(known)}"
            raise UserError(f'{where} has the unknown key "{key!s:.100}"', remedy)
