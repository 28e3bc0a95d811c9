import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_tfsub.remote.agent.shell import arguments
from airflow_tfsub.remote.protocol.errors import PermanentAgentError
from airflow_tfsub.spec.commands import parse_command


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


@pytest.fixture
def plain_sh(monkeypatch):
    """A node without bash, whose sh has no pipefail."""
    run = subprocess.run
    monkeypatch.setattr("shutil.which", lambda _: None)
    monkeypatch.setattr(subprocess, "run", lambda argv, **more: run(["false"] if "pipefail" in argv else argv, **more))


@pytest.mark.parametrize("line", ["false | cat", "false|cat", 'echo "$(false | cat)"', 'echo "`false | cat`"'])
def test_without_pipefail_a_pipe_is_refused(plain_sh, line):
    with pytest.raises(PermanentAgentError, match="command: it has a pipe"):
        arguments(line, {})


@pytest.mark.parametrize("line", ["true || true", "echo 'a|b' \"a|b\" a\\|b", "true # a | b", "true >| /dev/null"])
def test_without_pipefail_any_other_line_runs_and_hides_no_failure(plain_sh, line):
    assert subprocess.run(arguments(f"{line}\nsh -c 'exit 3'; true", {}), capture_output=True).returncode == 3


@given(
    st.lists(st.sampled_from(["%", "log_dir", "%input_path%", "%logdir%", "%percent%", "inputs.a", "5"])).map("".join)
)
def test_text_whose_percent_signs_are_replaced_arrives_as_it_was_typed(text):
    escaped = f"<{text.replace('%', '%percent%')}>"
    for command in (["printf", "%s", escaped], f"printf %s '{escaped}'"):
        assert output_of(parse_command(command), "a path") == f"<{text}>".encode()
