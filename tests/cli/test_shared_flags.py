"""A flag that several commands have means the same in each."""

import argparse

import pytest
from command import run

from msprobe.cli.main import whole_parser


def actions_with(flag, parser=None):
    for action in (parser := parser or whole_parser())._actions:
        if action.nargs == argparse.PARSER:
            yield from (found for command in action.choices.values() for found in actions_with(flag, command))
        elif flag in action.option_strings:
            yield parser.prog, action


@pytest.mark.parametrize(
    ("flag", "text", "value"), [("--jobs", "2", 2), ("--timeout", "0.5", 0.5), ("--fail-on", "never", "never")]
)
def test_each_command_reads_a_value_alike(flag, text, value):
    assert {(action.type or str)(text) for _, action in actions_with(flag)} == {value}


def test_o_names_the_output_except_in_canns_command_lines():
    others = {command for command, action in actions_with("-o") if "--output_path" not in action.option_strings}

    assert {command.split()[1] for command in others} == {"convert", "msaccucmp"}


def test_a_folder_after_canns_o_is_refused_with_the_right_flag():
    ran = run("convert", "-d", "dumps", "-o", "out")

    assert ran.status == 2 and "-out the folder" in ran.stderr
