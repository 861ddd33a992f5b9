"""The command line in a real terminal and real shells."""

import shlex
import shutil

import pytest

from tests.support.terminal import Terminal

SHELLS = {
    "bash": (["bash", "--norc"], 'eval "$(corral completion bash)"'),
    "zsh": (["zsh", "-f"], 'autoload compinit; compinit -D -u; eval "$(corral completion zsh)"'),
    "fish": (["fish", "--no-config", "--private"], "corral completion fish | source"),
}


@pytest.fixture
def shell(cluster, tmp_path):
    program = tmp_path / "corral"
    program.write_text(f'#!/bin/sh\nexec {shlex.join(cluster.program)} "$@"\n')
    program.chmod(0o755)
    variables = {
        "CORRAL_HOME": cluster.home.path,
        "HOME": tmp_path,
        "PATH": f"{tmp_path}:{cluster.environment['PATH']}",
    }
    return lambda command: Terminal(command, size=(80, 24), env=variables, cwd=cluster.work)


def enter(terminal, line):
    terminal.type(line)
    terminal.press("Enter")


def test_a_table_fits_and_is_coloured_unless_that_is_unwanted(cluster, shell):
    id = cluster.start("--name", "計算" * 30, "--", "sleep", 600)
    for prefix, coloured in (("", True), ("NO_COLOR=1", False)):
        with shell(["sh", "-c", f"{prefix} corral jobs; echo end; sleep 600"]) as terminal:
            terminal.wait_for("end")
            _, row, end = terminal.screen().strip().splitlines()[:3]
            assert (row.split()[0], end) == (id, "end")
            assert "…" in row
            assert ("\x1b[32mRunning" in terminal.screen(styled=True)) == coloured


def test_an_interactive_job_gets_the_keys_and_the_size_and_gives_the_terminal_back(shell):
    script = """
        stty -g >before
        corral run --interactive -- env PS1='job> ' sh
        echo status $?
        stty -g | cmp - before && echo restored
        sleep 600
    """
    with shell(["sh", "-c", script]) as terminal:
        terminal.wait_for("job>")
        terminal.resize(100, 30)
        enter(terminal, "until stty size | grep 100; do sleep 0.1; done")
        terminal.wait_for("30 100")
        enter(terminal, "echo blocked | tr a-z A-Z | cat - /dev/tty")
        terminal.wait_for("BLOCKED")
        terminal.press("C-c")
        terminal.wait_for("^C\njob>")
        enter(terminal, "exit 6")
        terminal.wait_for("status 6")
        terminal.wait_for("restored")


@pytest.mark.parametrize("name", SHELLS)
def test_a_shell_completes_commands_options_and_nodes(shell, name):
    if not shutil.which(name):
        pytest.skip(f"needs {name}")
    command, setup = SHELLS[name]
    with shell(command) as terminal:
        enter(terminal, f"{setup}; printf 'set%s\\n' up")
        terminal.wait_for("setup")
        for typed, finished in (("corral node dr", "node drain"), ("--rea", "--reason"), ("x lo", "x local")):
            terminal.type(typed)
            terminal.press("Tab")
            terminal.wait_for(finished)
