"""ssh between a job's nodes, through real sshd servers that share their users' homes."""

import os
import shlex
from pathlib import Path

import pytest

from backend.agent.bootstrap import SYSTEM_PATH
from backend.api.jobs import ActOnJobs, JobAction, Submit, WaitForJob
from backend.model.jobs import Ask, JobState, Launch
from tests.support.corral import Corral
from tests.support.sshd import SshNodes, needs_sshd
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def nodes():
    with SshNodes(3, private_tmp=True) as nodes:
        (nodes.folder / "work").mkdir()
        (nodes.folder / "work").chmod(0o1777)
        yield nodes


@pytest.fixture(scope="module")
def site(nodes):
    config = nodes.config("jobs_per_cpu = 8") + "[jobs]\ntemp_uids = [53100, 53110]\n"
    with Corral(config) as corral:
        yield corral.up()


class Job:
    """A job of alice's on n1 and n2, and a way to act on n1 as its command would."""

    def __init__(self, site, nodes, **ask):
        self._site, self._node, self.uid = site, nodes["n1"], nodes.uids["alice"]
        script = b"env >env.new; mv env.new env-$CORRAL_JOB_ID; exec sleep 600"
        launch = Launch(command=[b"sh", b"-c", script], directory=f"{nodes.folder}/work", environment=[])
        os.seteuid(self.uid)
        try:
            client = site.client()
        finally:
            os.seteuid(0)
        with client:
            self.id = client.call(Submit(launch=launch, ask=Ask(nodes=2, on="n[1-2]", **ask))).id
            client.call(WaitForJob(id=self.id, state=JobState.RUNNING))
        wait_until((dump := nodes.folder / "work" / f"env-{self.id}").exists, "the job's variables")
        self.variables = dict(line.split("=", 1) for line in dump.read_text().splitlines())
        self.user = self.variables.get("USER", "alice")

    def run(self, script, **options):
        command = (
            f"exec setpriv --reuid {self.user} --regid {self.uid} --clear-groups sh -c {shlex.quote(script)}"
        )
        return self._node.run(command, check=False, **options)

    def ssh(self, node, command, **options):
        return self.run(f"{self.variables['CORRAL_SSH']} -x {node} {shlex.quote(command)}", **options)

    def act(self, verb):
        with self._site.client() as client:
            client.call(ActOnJobs(action=JobAction(verb=verb), ids=[self.id]))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.act("kill")
        self._site.wait(self.id)


def authorized_keys(nodes):
    return nodes.home("alice") / ".ssh" / "authorized_keys"


def key_folders(nodes):
    return [path for node in nodes for path in node.folder.glob("lib/corral-agent/*@*")]


@needs_sshd
def test_ssh_lands_inside_the_job_and_the_key_dies_with_it(site, nodes):
    before = authorized_keys(nodes).read_bytes()
    with Job(site, nodes) as job:
        done = job.ssh(
            "n2", "echo $(hostname) $(whoami) $CORRAL_JOB_ID $(cat); exit 3", stdin=None, input="in"
        )
        assert (done.returncode, done.stdout) == (3, f"n2 alice {job.id} in\n"), done.stderr
        assert authorized_keys(nodes).read_text().count("corral-job") == 1

        nodes["n2"].kill_agent()
        wait_until(lambda: job.ssh("n2", "setsid sleep 4321 </dev/null >/dev/null 2>&1 &").returncode == 0)
        (pid,) = wait_until(lambda: [p for p in nodes["n2"].pids("sleep 4321") if is_sleep(p)])
        if site.node("n2")["containment"] != "processes":
            assert f"/job_{job.id}/" in Path(f"/proc/{pid}/cgroup").read_text()
        job.act("suspend")
        assert "is suspended" in job.ssh("n2", "true").stderr
    assert not nodes["n2"].pids("sleep 4321") and not key_folders(nodes)
    assert authorized_keys(nodes).read_bytes() == before


def is_sleep(pid):
    return os.path.realpath(f"/proc/{pid}/exe").endswith("/sleep")


@needs_sshd
def test_the_key_opens_nothing_else(site, nodes):
    with Job(site, nodes) as job:
        plain = "ssh -F none -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null"
        plain += f" -i {job.variables['CORRAL_JOB_KEY']}"
        assert job.run(f"{plain} n2 'echo $CORRAL_JOB_ID'").stdout == f"{job.id}\n"
        outside = job.run(f"{plain} n3 echo in")
        assert outside.returncode and not outside.stdout
        assert "Accepted publickey for alice" in (nodes["n3"].folder / "log").read_text()
        assert "administratively prohibited" in job.run(f"{plain} -W localhost:22 n2").stderr

        folder = os.path.dirname(job.variables["CORRAL_SSH"])
        assert nodes["n1"].run(f"cat {folder}/key", user="admin", check=False).returncode
        entrance = next(nodes["n1"].path(folder).glob("enter-*")).name
        script = f"SSH_ORIGINAL_COMMAND='echo in' sh {folder}/{entrance}"
        other = nodes["n1"].run(script, user="admin", check=False)
        assert (other.returncode, other.stdout, other.stderr) == (
            255,
            "",
            f"corral: job {job.id} is not yours\n",
        )

        nodes["n1"].path(f"{folder}/join").unlink()
        unanswered = job.ssh("n1", "echo in")
        assert (unanswered.returncode, unanswered.stdout) == (255, "")


@needs_sshd
def test_a_temporary_user_lands_as_itself(site, nodes):
    with Job(site, nodes, temp_user=True) as job:
        done = job.ssh("n2", "echo $(whoami) $CORRAL_JOB_ID; exit 4")
        assert job.user != "alice" and (done.returncode, done.stdout) == (4, f"{job.user} {job.id}\n"), (
            done.stderr
        )


@needs_sshd
def test_authorized_keys_is_edited_with_the_users_rights_only(site, nodes):
    path, roots = authorized_keys(nodes), nodes.home("root") / ".ssh" / "authorized_keys"
    before = roots.read_bytes()
    path.rename(saved := path.with_name("saved"))
    path.symlink_to(roots)
    try:
        with Job(site, nodes) as job:
            assert roots.read_bytes() == before
            wait_until(
                lambda: any("Permission denied" in event["message"] for event in site.events("--job", job.id))
            )
    finally:
        saved.replace(path)


@needs_sshd
def test_keys_left_by_a_reboot_are_pruned(site, nodes):
    job = Job(site, nodes)
    for name in ("n1", "n2"):
        nodes[name].power_off()
    assert key_folders(nodes) and "corral-job" in authorized_keys(nodes).read_text()
    for name in ("n1", "n2"):
        nodes[name].power_on()
    wait_until(lambda: not key_folders(nodes))
    assert "corral-job" not in authorized_keys(nodes).read_text()
    assert site.wait(job.id)["state"] == "Error"


def test_local_nodes_reach_each_other_without_ssh_or_cgroups():
    with Corral('[cluster]\ncontainment = "processes"\n', environment={"PATH": SYSTEM_PATH}) as corral:
        corral.up("--local-nodes", 2)
        script = """$CORRAL_SSH -o A=b local2 'echo $CORRAL_NODE; setsid sleep 600 >/dev/null 2>&1 & echo $!'
                    $CORRAL_SSH elsewhere true"""
        job = corral.run("--nodes", 2, "--", "sh", "-c", script)
        assert corral.wait(job)["exit_status"] == 255
        node, pid, refusal = corral.cli("logs", job).stdout.splitlines()
        assert node == "local2" and "not a node of job" in refusal
        wait_until(lambda: not os.path.exists(f"/proc/{pid}"))


def test_a_session_between_local_nodes_is_charged_to_its_own_node_alone():
    with Corral('[cluster]\ncontainment = "processes"\n', environment={"PATH": SYSTEM_PATH}) as corral:
        corral.up("--local-nodes", 2)
        script = "$CORRAL_SSH local2 'echo $$ >pid; exec sleep 600'"
        job = corral.start("--nodes", 2, "--", "sh", "-c", script)
        file = corral.work / "pid"
        pid = int(wait_until(lambda: file.exists() and file.read_text()))
        nodes = wait_until(lambda: [each["node"] for each in corral.json("ps", job) if each["pid"] == pid])
        assert nodes == ["local2"]
