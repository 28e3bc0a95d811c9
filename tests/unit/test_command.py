import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_tfsub.agent.command import arguments


def output_of(command, value):
    argv = arguments(command, {"input_path": value})
    return subprocess.run(argv, env={**os.environ, "TFSUB_INPUT_PATH": value}, capture_output=True, check=True).stdout


@pytest.mark.parametrize(
    "command",
    [
        "printf '<%s>' a%input_path%z",
        "printf '<%s>' \"a%input_path%z\"",
        "printf '<%s>' 'a%input_path%z'",
        "printf '<%s>' \"$(printf %s a%input_path%z)\"",
        "true \\' \"'\" && printf '<%s>' a%input_path%z",
        "# don't read %input_path%\ntrue a\\ #b && printf '<%s>' a%input_path%z",
        "A=a; printf '<%s>' \"$A%input_path%z\"",
        ["printf", "<%s>", "a%input_path%z"],
    ],
)
@settings(max_examples=40)
@given(value=st.text("a /'\"$`\\;*(){}\n%é-", max_size=12) | st.sampled_from(["$(echo no)", "%log_dir%"]))
def test_a_value_stays_one_piece_of_text(command, value):
    assert output_of(command, value) == f"<a{value}z>".encode()


@pytest.mark.parametrize("line", ["false | cat", "false; echo done", "false\necho done"])
def test_a_shell_line_does_not_hide_a_failure(line):
    assert subprocess.run(arguments(line, {}), capture_output=True).returncode == 1
