"""Run by test_cgroup2_lab.py inside the virtual machine, where starting a command takes seconds."""

from pathlib import Path

from backend.api.jobs import ActOnJobs, JobAction, ShowJob
from backend.api.nodes import ListNodes
from tests.support.attached import WORKLOAD, Attached
from tests.support.schedulers import SlurmLab
from tests.support.waiting import wait_until

MIB = 1 << 20
SLOW = 240


def check(lab, client):
    def act(verb):
        outcome = client.call(ActOnJobs(action=JobAction(verb=verb), ids=[id]))
        assert outcome.ok and "no agent" not in outcome.message, outcome

    def await_row(condition):
        return wait_until(
            lambda: condition(row := client.call(ShowJob(id=id)).row) and row, timeout=SLOW, every=1
        )

    def containments():
        return [node.containment for node in client.call(ListNodes())]

    wait_until(lambda: containments() == ["cgroup2"] * 2, timeout=SLOW, every=1)
    id = lab.submit(f"trap '' TSTP; {WORKLOAD}", "--mem=300M")
    row = await_row(lambda row: (row.mem or 0) > 100 * MIB and (row.cpu or 0) > 0)
    assert row.mem < 125 * MIB, row
    (cgroup,) = Path("/sys/fs/cgroup", lab.folder.name).glob("system.slice/n?_slurmstepd.scope/*/step_batch")
    act("suspend")
    assert lab.state(id) == "SUSPENDED" and "frozen 1" in (cgroup / "user/cgroup.events").read_text()
    kernel = int((cgroup.parent / "cpu.stat").read_text().split()[1]) / 1e6
    await_row(lambda row: row.state == "Suspended" and abs(row.cpu_seconds - kernel) < 0.5)
    act("resume")
    assert lab.state(id) == "RUNNING" and "frozen 0" in (cgroup / "user/cgroup.events").read_text()
    act("kill")
    assert lab.state(id) == "CANCELLED"
    # Slurm 22.05 cannot remove a job's cgroup inside a cgroup namespace, so look for the process.
    assert lab.attempt("pgrep", "-f", "^python3 -c held").returncode == 1
    print(f"sampled and controlled {cgroup.parent.name}")


if __name__ == "__main__":
    with SlurmLab("MessageTimeout=60") as lab:
        corral = Attached(lab)  # the machine is thrown away, so nothing needs stopping
        corral.cli("up", "--attach", "slurm", timeout=SLOW)
        try:
            with corral.client() as client:
                check(lab, client)
        except BaseException:
            print(corral.log(), *(path.read_text()[-2000:] for path in lab.folder.glob("*.log")))
            raise
