"""The whole product, on local nodes and behind real sshd."""

import os
import signal
from contextlib import contextmanager

import pytest

from backend.api.health import CheckNodes, ShowHealth
from backend.api.nodes import ListNodes
from backend.config.health import Healing
from backend.model.nodes import Drain, Node, NodeState, Source, Verdict
from backend.server.auto_healing import Attempts, failing_together, faults_of
from tests.support.corral import Corral
from tests.support.inboxes import mail_server, web_server
from tests.support.sshd import SshNodes, needs_sshd
from tests.support.waiting import wait_until

CHECK = """
[health]
interval = "{interval}"
[[health.checks]]
name = "scratch"
command = "! cat {folder}/broken-$CORRAL_NODE 2>/dev/null"
"""
STEPS = """
[[healing.steps]]
name = "useless"
command = "echo useless >> {folder}/ran-$CORRAL_NODE; echo tried $CORRAL_FAILED_CHECKS; exit 1"
[[healing.steps]]
name = "other"
when = ["mounts"]
command = "echo other >> {folder}/ran-$CORRAL_NODE"
[[healing.steps]]
name = "cure"
on = "server"
needs_idle = true
command = "read id host; echo cure >> {folder}/ran-$host; rm -f {folder}/broken-$host"
"""


class Site:
    def __init__(self, corral, folder):
        self.corral, self.folder, self.cli = corral, folder, corral.cli

    def check(self, nodes):
        with self.corral.client() as client:
            return list(client.stream(CheckNodes(nodes=nodes)))

    def spoil(self, *nodes):
        for node in nodes:
            (self.folder / f"broken-{node}").write_text("gone")
        self.check(",".join(nodes))

    def mend(self, node):
        (self.folder / f"broken-{node}").unlink()
        self.check(node)

    def ran(self, node):
        path = self.folder / f"ran-{node}"
        return path.read_text().split() if path.exists() else []

    def row(self, node):
        with self.corral.client() as client:
            return client.call(ListNodes(nodes=node))[0]

    def runs(self, node):
        with self.corral.client() as client:
            return client.call(ShowHealth(node=node)).runs

    def await_state(self, node, state):
        wait_until(
            lambda: (row := self.row(node)).state == state and not row.healing, f"{node} {state}", every=0.1
        )

    def await_event(self, type):
        return wait_until(lambda: [e for e in self.corral.events() if e["type"] == type], type, every=0.2)


@contextmanager
def local_site(folder, config, nodes, interval="1h"):
    with Corral((CHECK + config).format(folder=folder, interval=interval)) as corral:
        yield Site(corral.up("--local-nodes", nodes), folder)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Each test has a node to itself."""
    with local_site(tmp_path_factory.mktemp("site"), STEPS, 6) as site:
        yield site


def test_steps_run_in_order_until_the_checks_pass(site):
    site.spoil("local1")
    assert site.row("local1").reason == "failed check scratch: gone (exit status 1)"
    assert "gone" in site.cli("node", "check", "local1", status=1).stdout
    plan = site.cli("node", "heal", "--dry-run", "local1").stdout
    assert "1. useless" in plan and "3. cure" in plan and site.ran("local1") == []
    said = site.cli("node", "heal", "local1").stdout
    assert site.ran("local1") == ["useless", "cure"] and site.row("local1").state == "Alive"
    (run,) = site.runs("local1")
    assert run.healed and "tried scratch" in said and "tried scratch" in [line.text for line in run.lines]
    assert "no step was run" in site.cli("node", "heal", "local1").stdout


def test_an_admins_decision_outlasts_checks_and_healing(site):
    site.cli("node", "drain", "local2", "--reason", "swap fan")
    site.spoil("local2")
    site.mend("local2")
    row = site.row("local2")
    assert (row.state, row.drained, row.reason) == ("Alive", True, "swap fan")
    site.cli("node", "state", "local2", "Suspected", "--reason", "smells")
    assert "stays Suspected" in site.cli("node", "heal", "local2").stdout
    assert (site.row("local2").state, site.row("local2").drained) == ("Suspected", True)


def test_a_pass_lifts_only_the_checkers_suspicion(site):
    site.cli("event", "post", "PING_CHECKER_NODE_SUSPECTED", "--node", "local3")
    assert site.row("local3").state == "Suspected"
    site.check("local3")
    assert site.row("local3").state == "Alive"
    site.cli("event", "post", "CPUSET_ERROR", "--node", "local3")
    site.check("local3")
    assert site.row("local3").state == "Suspected"
    site.cli("node", "heal", "local3")
    assert (site.row("local3").state, site.ran("local3")) == ("Alive", ["useless"])


@pytest.mark.parametrize(
    "node, then", [("local4", "job ends"), ("local5", "recovers"), ("local6", "returned")]
)
def test_a_step_waits_for_an_idle_node_and_looks_again(site, node, then):
    job = site.corral.start("--on", node, "--", "sleep", "600")
    site.spoil(node)
    with site.corral.popen("node", "heal", node) as heal:
        assert any("waiting for jobs" in line for line in heal.stdout)
        assert site.row(node).healing
        if then == "job ends":
            site.cli("kill", job)
        elif then == "recovers":
            site.mend(node)
        else:
            site.cli("node", "state", node, "Alive")
        assert heal.wait() == (then == "returned")
    assert ("cure" in site.ran(node)) == (then == "job ends")
    assert (site.corral.job(job)["state"] == "Running") == (then != "job ends")


def test_node_exec_groups_output_and_bounds_time_and_size(site):
    script = 'case $CORRAL_NODE in local3) echo odd; exit 4;; *) echo "same";; esac'
    said = site.cli("node", "exec", "local[1-3]", "--", script, status=1).stdout
    assert said.count("same") == 1 and "local[1-2]" in said and "exit status 4" in said
    slow = site.cli("node", "exec", "local1", "--timeout", "0.2", "--", "sleep", "600", status=1)
    assert "killed after 0.2 s" in slow.stderr
    flood = site.cli("node", "exec", "local1", "--", "yes | head -c 6000000").stdout
    assert len(flood) < 4_200_000 and "output cut" in flood


def test_node_exec_logs_the_program_without_its_arguments_or_variables(site):
    site.cli("node", "exec", "local1", "--", "PASSWORD='two words' echo third")
    assert [e["message"] for e in site.corral.events() if e["type"] == "NODE_EXEC"][-1] == "ran echo"


AUTO = '[healing]\nauto = true\ndelay = "0.1s"\nbackoff = "0.1s"\n'


def test_a_flapping_node_is_left_to_a_person_even_after_a_crash(tmp_path):
    with local_site(tmp_path, AUTO + "max_attempts = 2\n" + STEPS, 3) as site:
        site.cli("node", "state", "local2", "Suspected")
        site.cli("node", "drain", "local3")
        site.spoil("local2", "local3")
        for _ in range(2):
            site.spoil("local1")
            site.await_state("local1", "Alive")
        os.kill(site.corral.json("status")["server_pid"], signal.SIGKILL)
        wait_until(lambda: site.cli("up", "--local-nodes", 3, status=None).returncode == 0)
        site.spoil("local1")
        site.await_event("HEALING_GIVEN_UP")
        assert site.ran("local1").count("cure") == 2 and site.ran("local2") == site.ran("local3") == []
        site.cli("node", "heal", "local1")
        site.spoil("local1")
        site.await_state("local1", "Alive")
        assert site.ran("local1").count("cure") == 4


def test_a_common_fault_halts_healing_and_then_nodes_take_turns(tmp_path):
    step = """max_at_once = 1
[[healing.steps]]
name = "alone"
command = "cd {folder}; mkdir busy || touch clash; sleep 0.3; rmdir busy; rm broken-$CORRAL_NODE"
"""
    with local_site(tmp_path, AUTO + step, 4) as site:
        site.check("local[1-4]")
        for node in ("local2", "local3"):
            (tmp_path / f"broken-{node}").touch()
        site.spoil("local1")  # the others have not been checked yet
        (halt,) = site.await_event("HEALING_HALTED")
        assert sorted(halt["nodes"]) == ["local1", "local2", "local3"] and site.runs("local1") == []
        site.cli("node", "drain", "local3")
        site.await_state("local1", "Alive")
        site.await_state("local2", "Alive")
        assert not (tmp_path / "clash").exists()


def test_only_failures_close_in_time_are_together():
    config = Healing(halt_at=3, halt_window=60)
    assert failing_together({"a": 0, "b": 100, "c": 200, "d": 250}, 1000, config) == []
    assert failing_together({"a": 0, "b": 190, "c": 200, "d": 250}, 1000, config) == ["b", "c", "d"]


def test_the_pause_between_attempts_doubles():
    assert [Attempts(count, 1000).next_at(Healing(backoff=60)) for count in range(4)] == [0, 1060, 1120, 1240]


def test_a_schedulers_own_suspicion_is_healed_but_not_its_admins():
    def healed(source, actor, drained_by=None, why="corral: fan"):
        verdict = Verdict(source=source, state=NodeState.SUSPECTED, reason="", actor=actor, since=0)
        drain = drained_by and Drain(reason=why, actor=drained_by, since=0)
        return bool(faults_of(Node(name="n1", verdicts=(verdict,), drain=drain), "slurm"))

    assert healed(Source.SCHEDULER, "slurm itself") and not healed(Source.SCHEDULER, "slurm")
    assert not healed(Source.CHECKER, "corral", "slurm") and not healed(
        Source.CHECKER, "corral", "corral", "fan"
    )
    assert healed(Source.CHECKER, "corral", "corral") and not healed(Source.CHECKER, "corral", "root")


def test_periodic_checks_and_no_steps(tmp_path):
    with local_site(tmp_path, "", 1, interval="0.3s") as site:
        (tmp_path / "broken-local1").touch()
        site.await_state("local1", "Suspected")
        assert "[[healing.steps]]" in site.cli("node", "heal", "local1", status=1).stdout
        (tmp_path / "broken-local1").unlink()
        site.await_state("local1", "Alive")
        types = [event["type"] for event in site.corral.events()]
        assert types.count("CHECK_FAILED") == types.count("CHECKS_PASSED") == 1


OVER_SSH = """
[[health.checks]]
name = "scratch"
command = "test ! -e /run/broken && test ! -e /run/wedged"
[[healing.steps]]
name = "remount"
command = "rm -fv /run/broken"
[[healing.steps]]
name = "power"
on = "server"
reboots = true
command = "cat > {folder}/asked"
[notify]
gather = "0.2s"
mail = "ops@example.org"
smtp_host = "127.0.0.1"
smtp_port = {mail.port}
webhook = "{web.url}"
"""


@needs_sshd
def test_nodes_behind_sshd_break_and_return(tmp_path):
    with (
        mail_server() as mail,
        web_server() as web,
        SshNodes(2) as nodes,
        Corral(nodes.config() + OVER_SSH.format(folder=tmp_path, mail=mail, web=web)) as corral,
    ):
        site = Site(corral.up(), tmp_path)
        nodes["n1"].run("touch /run/broken")
        site.cli("node", "check", "n[1-2]", status=1)
        assert (site.row("n1").state, site.row("n2").state) == ("Suspected", "Alive")
        wait_until(lambda: any("Suspected nodes: n1" in letter["Subject"] for letter in mail.messages))
        assert "removed" in site.cli("node", "heal", "n1").stdout and site.row("n1").state == "Alive"

        nodes["n2"].run("touch /run/wedged")
        nodes["n2"].cut()
        site.await_state("n2", "Suspected")
        wait_until(lambda: any("n2: NODE_UNREACHABLE" in post["body"] for post in web.messages))
        with corral.popen("node", "heal", "n2") as heal:
            assert any("waiting for the node to reboot" in line for line in heal.stdout)
            assert (tmp_path / "asked").read_text() == "2 n2\n"
            nodes["n2"].reboot()
            nodes["n2"].restore()
            assert "healed by power" in heal.stdout.read() and heal.wait() == 0
        site.await_state("n2", "Alive")

        job = corral.run("--on", "n2", "--name", "x\nBcc: y", "--notify", "me@example.org", "--", "true")
        assert corral.wait(job)["state"] == "Terminated"
        (letter,) = wait_until(
            lambda: [letter for letter in mail.messages if letter["To"] == "me@example.org"]
        )
        assert f"job {job}" in letter.get_content()
