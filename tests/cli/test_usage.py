"""What the command line does before it reaches a server."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from backend.model.errors import UsageError
from console.cli import catalogue
from console.cli.main import run_command
from tests.support.corral import ROOT, THIS_CHECKOUT

NAMES = [name for name in catalogue.LISTED if name]


def parse(line):
    command, name, rest = catalogue.choose(shlex.split(line))
    return command.parse(name, rest)


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a command in this process, and returns its exit status, stdout and stderr."""
    monkeypatch.setenv("CORRAL_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(
        "console.cli.main.gc", type("Gc", (), dict.fromkeys(["freeze", "enable", "disable"], list))
    )

    def run(line):
        try:
            status = run_command(shlex.split(line))
        except SystemExit as leaving:
            status = leaving.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("name", NAMES)
def test_each_command_has_help_with_examples_that_parse_and_a_place_in_the_docs(run, name):
    status, text, _ = run(f"{name} --help")
    assert status == 0
    assert f"corral {name}" in text.partition("examples:")[2]
    for example in catalogue.load(name).examples:
        for line in re.findall(r"corral ((?:'[^']*'|[^&|>)'$]|\$(?=\())+)", example):
            parse(line.replace("$(corral run -- make", "1"))
    assert f"`corral {name}" in (ROOT / "docs/commands.md").read_text()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("jbos", "did you mean `corral jobs`?"),
        ("node n1", "`corral node` needs one of: "),
        ("node haal n1", "did you mean `corral node heal`?"),
        ("drain n1", "did you mean `corral node drain`?"),
        ("node", "needs one of: state, drain"),
        ("run --mem 4000 -- true", "--mem: '4000' has no unit: write 4000M or 4000G"),
        ("run --time 30 -- true", "write 30s, 30m or 30h"),
        ("run --time 1:30 -- true", "write 1h30m or 1m30s"),
        ("run --cpus 0 -- true", "--cpus: '0' is not a whole number from 1"),
        ("run --cpu 2 -- true", "did you mean --cpus?"),
        ("run --on-limit pause -- true", "not one of kill, suspend, warn"),
        ("run", "give the command to run"),
        ("run python fit.py --name x", "put -- before the command"),
        ("run git log -- file", "put -- before the command"),
        ("run --name \udcff -- true", "not UTF-8"),
        ("kill", "give job ids or --where"),
        ("kill 1 --where idle", "not both"),
        ("kill --where ''", "--where is empty"),
        ("kill --where ' '", "--where is empty"),
        ("signal NOPE 1", "not a signal"),
        ("set 1", "give what to change"),
        ("wait 1 --timeout nan", "--timeout"),
        ("wait 1 --state done", "not one of Waiting"),
        ("monitor", "-j"),
        ("up --local-nodes 2 --attach oar", "exclude each other"),
        ("up --local-nodes 100000", "at most 256"),
        ("--read-only kill 1", "unknown option --read-only"),
        ("", "needs a terminal"),
    ],
    ids=ascii,
)
def test_a_usage_error_is_a_line_or_two_and_status_2(run, line, expected):
    status, out, error = run(line)
    assert (status, out) == (2, "")
    assert expected in error
    assert len(error.splitlines()) <= 2


@pytest.mark.parametrize(
    "line", ["status", "jobs --json", "run -- true", "kill 1", "monitor -j 1", "events -f"]
)
def test_a_missing_server_is_one_line_with_the_fix(run, line):
    status, out, error = run(line)
    assert (status, out) == (1, "")
    assert re.fullmatch(r"corral: no server is running .* `corral up`\n", error)


def test_words_are_read_as_people_type_them():
    assert parse("run --name x sleep 5").program == ["sleep", "5"]
    assert parse("run -- env -- --json").program == ["env", "--", "--json"]
    assert parse("exec 7 --tasks 2 ls -l").program == ["ls", "-l"]
    assert parse("--json kill 1 --config c 2").ids == ["1", "2"]
    assert parse("jobs -a -at-limit -user:root").filter == ["!at-limit", "!user:root"]
    assert parse("wait 1 --state RUNNING --timeout 2m").timeout == 120
    assert parse("node state n1 dead").state == "Dead"
    assert [parse(f"signal {name} 1").signal for name in ("term", "SIGTERM", "15")] == [15] * 3
    assert vars(parse("monitor --job_id=3 -v -f5")).items() >= {"job": "3", "frequency": 5}.items()
    with pytest.raises(UsageError):
        parse("job 1 2")


def test_init_writes_a_private_valid_file_and_replaces_none_unasked(run, tmp_path):
    file = tmp_path / "home/corral.toml"
    assert run("init --nodes n1,n2")[0] == 0
    assert file.stat().st_mode & 0o077 == 0
    assert 'nodes = ["n[1-2]"]' in run("config check")[1]
    assert "--force" in run("init")[2]
    assert run("init --force --attach Slurm")[0] == 0
    assert 'kind = "slurm"' in run("config check")[1]
    assert "n[1-2]" in file.with_suffix(".toml.old").read_text()


def test_init_detects_the_scheduler(run, monkeypatch):
    if not shutil.which("squeue"):
        pytest.skip("needs Slurm's commands")
    monkeypatch.setenv("SLURM_CONF", os.devnull)
    assert "attaching to slurm" in run("init")[1]
    assert 'kind = "slurm"' in run("config check")[1]


def test_config_check_hides_secrets(run, tmp_path):
    (tmp_path / "c.toml").write_text('[database]\ndsn = "postgresql://ana:s3cret@localhost/corral"')
    for form in ("", "--json"):
        status, out, error = run(f"config check {tmp_path}/c.toml {form}")
        assert status == 0
        assert "ana:***@localhost" in out
        assert "s3cret" not in out + error


def test_topology_lists_this_machines_cpus(run, tmp_path):
    assert len(run("topology")[1].splitlines()) == 1 + os.cpu_count()
    assert "name the folder that holds sys" in run(f"topology --sysroot {tmp_path}")[2]


@pytest.mark.parametrize("line", ["suspend 1", "jobs", "run -- true", "wait 1", "status", "nodes", "events"])
def test_quick_commands_import_nothing_heavy(tmp_path, line):
    environment = os.environ | {"CORRAL_HOME": str(tmp_path), "PYTHONPROFILEIMPORTTIME": "1"}
    log = subprocess.run(
        [*THIS_CHECKOUT, *line.split()], env=environment, capture_output=True, text=True
    ).stderr
    imported = set(re.findall(r"\| +(\w+)", log))
    assert "msgspec" in imported
    assert not imported & {"textual", "rich", "asyncssh", "psycopg", "plotext", "asyncio", "ClusterShell"}
