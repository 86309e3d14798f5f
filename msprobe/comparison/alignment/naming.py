"""What each side's operators are called in a language that both share."""

from collections.abc import Mapping
from typing import NamedTuple

from msprobe.comparison.alignment.synonyms import common_name, torch_name
from msprobe.dump.model import Dump


class Naming(NamedTuple):
    renamings: Mapping[str, str]  # to the bench's operators, by the user's mappings
    translates: bool  # from MindSpore's names into PyTorch's

    def renamed(self, operator: str) -> str:
        return self.renamings.get(operator, operator)

    def meaning(self, operator: str) -> str:
        """Equal for two operators that do the same."""
        return common_name(
            torch_name(operator) if self.translates and operator not in self.renamings else self.renamed(operator)
        )


def name_sides(target: Dump, bench: Dump, renamings: Mapping[str, str]) -> tuple[Naming, Naming]:
    is_mindspore = target.framework == "mindspore", bench.framework == "mindspore"
    return Naming(renamings, is_mindspore == (True, False)), Naming({}, is_mindspore == (False, True))
