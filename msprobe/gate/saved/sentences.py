"""Parsing the sentences that saved tables hold, under `Reason` and on the Summary sheet.

No other module parses them: within a run, the same facts are fields. Stored tables fix their wording.
"""

import re
from collections import Counter

from msprobe.comparison.results import Verdict

LEFT_OUT = re.compile(r"^not compared")
NONFINITE = re.compile(r"NaN or infinities disagree")
BENCH_ONLY_ROWS = re.compile(r"only in the bench")
_COUNT = re.compile(r"([0-9][0-9,]{0,20}) (pass|warning|error)")
_INHERITED = re.compile(
    r"inherited from (?:.+? \(see )?(.+?)\)?(?: in ((?:step|rank|proc)[0-9]*(?:/(?:rank|proc)[0-9]*)?))?"
)


def parse_inherited(reason: str) -> tuple[str, str]:
    """Return the call that a row inherited its error from, and that call's table, such as `step0/rank1`.

    Where the error first showed in a later call, that row stands for the call. The table is empty if it is the row's
    own, and both are empty for any other reason.
    """
    match = _INHERITED.fullmatch(reason)
    return (match[1], match[2] or "") if match else ("", "")


def parse_verdict_counts(text: str) -> Counter[Verdict]:
    """Read the counts from a text such as `105 compared (68 pass, 37 error)`."""
    return Counter({Verdict(word): int(count.replace(",", "")) for count, word in _COUNT.findall(text)})
