"""What each side's operators are called in a language that both share."""

from collections.abc import Mapping
from typing import NamedTuple

from msprobe.operators.table import common_name


class Naming(NamedTuple):
    renamings: Mapping[str, str]  # to the bench's operators, by the user's mappings

    def renamed(self, operator: str) -> str:
        return self.renamings.get(operator, operator)

    def meaning(self, operator: str) -> str:
        """Equal for two operators that do the same."""
        return common_name(self.renamed(operator))
