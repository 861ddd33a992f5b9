"""The product on a real Slurm. LAB_SLURM picks another build of it."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from backend.clusters.attached.poller import BURST
from backend.store.ledger import RECENT_JOBS
from tests.support.attached import HOSTILE_NAME, WORKLOAD, Attached, attached, cpu_ticks
from tests.support.corral import THIS_CHECKOUT
from tests.support.schedulers import SlurmLab
from tests.support.terminal import needs_tmux
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.lab, pytest.mark.skipif(bool(SlurmLab.missing()), reason=str(SlurmLab.missing()))]
MIB = 1 << 20


@pytest.fixture(scope="module")
def site():
    with attached(SlurmLab("SchedulerParameters=batch_sched_delay=0,sched_interval=1")) as corral:
        yield corral


@pytest.fixture
def corral(site):
    yield site
    site.lab.shell("squeue -h -o %F | sort -u | xargs -r scancel")
    wait_until(lambda: not site.lab.run("squeue", "-h") and not site.json("jobs"), every=0.3)


@pytest.fixture
def lab(corral):
    return corral.lab


def start(corral, script="sleep 600", *options, **how):
    id = corral.lab.submit(script, *options, **how)
    corral.wait(id, "Running")
    return id


def freezer(lab, id):
    return lab.shell(f"cat /sys/fs/cgroup/freezer/slurm*/uid_*/job_{id}/step_batch/freezer.state").strip()


def node_field(lab, node, field):
    return lab.run("sinfo", "-h", "-N", "-p", "main", "-n", node, "-O", f"{field}:").strip()


@needs_tmux
def test_the_console_shows_true_usage_and_controls_a_job(corral, lab):
    id = start(corral, f"echo hello; {WORKLOAD}", "--mem=300M", "-J", "solver")
    job = corral.await_job(id, lambda job: (job["mem"] or 0) > 100 * MIB and (job["cpu_seconds"] or 0) > 1)
    assert job["mem"] < 120 * MIB and job["mem_limit"] == 300 * MIB and job["user"] == "alice"
    assert corral.cli("logs", id).stdout == "hello\n"
    assert "python3" in [process["name"] for process in corral.json("ps", id)]
    with corral.console() as console:
        console.wait_for(re.compile(r"solver.*Running.*1[01]\d(\.\d)? ?M"))
        console.press("s")
        console.wait_for(re.compile(r"solver.*Suspended"))
        assert lab.state(id) == "SUSPENDED"
        seconds = cpu_ticks(lab, "python3 -c held") / 100
        corral.await_job(id, lambda job: abs(job["cpu_seconds"] - seconds) < 0.2 and job["cpu"] == 0)
        wait_until(lambda: freezer(lab, id) == "FROZEN")
        console.press("r")
        console.wait_for(re.compile(r"solver.*Running"))
        assert lab.state(id) == "RUNNING"
        wait_until(lambda: freezer(lab, id) == "THAWED" and cpu_ticks(lab, "python3 -c held") > 100 * seconds)
        console.press("x")
        console.wait_for(re.compile(rf"(?i)kill.*{id}"))
        console.press("y")
        lab.wait_for_state(id, "CANCELLED")
    job = corral.wait(id)
    assert (job["state"], job["exit_status"]) == ("Error", 143) and job["mem_peak"] > 100 * MIB
    assert not lab.shell(f"find /sys/fs/cgroup/freezer -name job_{id}")
    actors = {event["type"]: event["actor"] for event in corral.events("--job", id)}
    assert actors["SUSPEND_REQUEST"] == actors["KILL_REQUEST"] == "root" and actors["JOB_ENDED"] == "slurm"
    assert any(sample["mem"] > 100 * MIB for sample in corral.json("history", id) if sample["mem"])


@needs_tmux
def test_a_hostile_name_is_one_literal_row(corral, lab):
    id = lab.submit("true", "-H", "-p", "main,spare", "-J", HOSTILE_NAME)
    corral.wait(id, "Hold")
    (job,) = corral.json("jobs")
    assert (job["name"], job["queue"], job["reason"]) == (HOSTILE_NAME, "main,spare", "JobHeldUser")
    _, row = corral.cli("jobs").stdout.splitlines()
    assert "a|b" in row and "x[/bold]y" in row and "\x1b" not in row
    with corral.console() as console:
        console.wait_for(re.compile(r"a\|b.*x\[/bold\]y.*Hold"))


def test_suspended_is_said_only_once_the_processes_have_stopped(corral, lab):
    id = start(corral, "trap '' TSTP; while :; do :; done", "-t", "10")
    corral.await_job(id, lambda job: job["cpu"])
    assert "suspended" in corral.cli("suspend", id).stdout
    assert freezer(lab, id) == "FROZEN"
    time.sleep(5)
    corral.cli("resume", id)
    assert freezer(lab, id) == "THAWED"
    job = corral.job(id)
    minutes, seconds = map(int, lab.field(id, "TimeUsed").split(":"))
    assert (
        job["run_seconds"]
        < 60 * minutes + seconds + 4
        < time.time() - int(lab.shell(f"SLURM_TIME_FORMAT=%s squeue -hj {id} -o %S")) + 1
    )


def test_a_resume_onto_taken_cores_asks_first(corral, lab):
    first = start(corral, "sleep 600", "-w", "n1", "--exclusive")
    corral.cli("suspend", first)
    second = start(corral, "sleep 600", "-w", "n1")
    assert f"share its cores with job {second}" in corral.cli("resume", first, status=1).stderr
    assert lab.state(first) == "SUSPENDED"
    corral.cli("resume", "--force", first)
    assert lab.state(first) == "RUNNING"


def test_a_timed_suspension_ends_by_itself(corral, lab):
    id = start(corral)
    corral.cli("suspend", "--for", "3s", id)
    corral.wait(id, "Running")
    assert lab.state(id) == "RUNNING"
    assert [event["actor"] for event in corral.events("--job", id) if event["type"] == "RESUME_REQUEST"] == [
        "corral"
    ]


def test_a_plain_suspend_cancels_the_timer(corral, lab):
    timed, kept = start(corral), start(corral)
    corral.cli("suspend", "--for", "12s", kept)
    assert "no longer resume" in corral.cli("suspend", kept).stdout
    corral.cli("suspend", "--for", "12s", timed)
    corral.wait(timed, "Running")
    assert lab.state(kept) == "SUSPENDED"


def test_hold_release_walltime_and_signal(corral, lab):
    waiting = lab.submit("true", "--begin=now+1hour")
    corral.cli("hold", waiting)
    assert lab.field(waiting, "Reason") == "JobHeldAdmin"
    assert "released" in corral.cli("resume", waiting).stdout
    assert corral.job(waiting)["state"] == "Waiting"
    id = start(corral, "trap 'exit 7' USR1; echo ready; while :; do sleep 0.1; done")
    assert "cannot be held" in corral.cli("hold", id, status=1).stderr
    corral.cli("set", id, "--time", "150s")
    assert lab.field(id, "TimeLimit") == "3:00"
    wait_until(lambda: corral.cli("logs", id, status=None).stdout)
    corral.cli("signal", "USR1", id)
    job = corral.wait(id)
    assert (job["state"], job["exit_status"], job["scheduler_state"]) == ("Terminated", 7, "FAILED")


def test_what_slurm_cannot_do_is_refused_with_the_reason(corral):
    id = start(corral)
    assert "sbatch" in corral.cli("run", "--", "true", status=1).stderr
    assert "Slurm cannot" in corral.cli("set", id, "--mem", "1G", status=1).stderr
    assert "no Absent state" in corral.cli("node", "state", "n2", "Absent", status=1).stderr
    assert "no job" in corral.cli("kill", "987654", status=1).stderr


def test_an_array_is_folded_and_actions_count_its_tasks(corral, lab):
    array = lab.submit("echo task $SLURM_ARRAY_TASK_ID; sleep 600", "--array=1-900%2")

    def rows():
        return {job["id"]: job["array_size"] for job in corral.json("jobs")}

    wait_until(lambda: rows() == {f"{array}_1": 1, f"{array}_2": 1, f"{array}_[3-900%2]": 898}, every=0.3)
    corral.await_job(f"{array}_2", lambda job: job["mem"])
    assert corral.cli("logs", f"{array}_2").stdout == "task 2\n"
    assert "1 task" in corral.cli("kill", f"{array}_500").stdout
    (answer,) = corral.cli("kill", f"{array}_15", f"{array}_[11-20]").stdout.splitlines()
    assert "10 tasks" in answer
    assert "at most 4,000,001 tasks" in corral.cli("job", f"{array}_[{'0-4000000,' * 999}1]", status=2).stderr
    assert len(lab.run("squeue", "-h", "-r").splitlines()) == 889
    assert "887 tasks" in corral.cli("kill", array).stdout
    assert not lab.run("squeue", "-h")


def test_single_waiting_tasks_are_held_released_and_given_time(corral, lab):
    array = lab.submit("true", "--array=1-20", "--begin=now+1hour")

    def tasks(pattern):
        listed = lab.run("squeue", "-hr", "-o", "%K %r %l").splitlines()
        return sorted(int(line.split()[0]) for line in listed if pattern in line)

    assert "held (3 tasks)" in corral.cli("hold", f"{array}_[4-6]").stdout
    assert tasks("JobHeld") == [4, 5, 6]
    assert "released (1 task)" in corral.cli("resume", f"{array}_5").stdout
    assert "cannot be resumed" in corral.cli("resume", f"{array}_9", status=1).stderr
    assert tasks("JobHeld") == [4, 6]
    corral.cli("set", f"{array}_2", "--time", "7m")
    assert tasks(" 7:00") == [2]


def test_several_tasks_of_one_row_are_each_acted_on(corral, lab):
    array = lab.submit("true", "--array=1-6", "--begin=now+1hour")
    assert corral.cli("hold", f"{array}_2", f"{array}_4").stdout.count("held (1 task)") == 2
    assert corral.cli("kill", f"{array}_3", f"{array}_5").stdout.count("killed (1 task)") == 2
    left = dict(line.split() for line in lab.run("squeue", "-hr", "-o", "%K %r").splitlines())
    assert {task: "Held" in why for task, why in left.items()} == {
        "1": False,
        "2": True,
        "4": True,
        "6": False,
    }


def test_a_waiting_heterogeneous_job_is_killed_only_whole(corral, lab):
    submit = ("sbatch", "--parsable", "--begin=now+1hour", "-n1", ":", "-n1", "--wrap", "true")
    id = lab.run(*submit, user="alice").strip()
    assert f"`corral kill {id}`" in corral.cli("kill", f"{id}+0", status=1).stderr
    assert len(lab.run("squeue", "-h").splitlines()) == 2
    assert corral.cli("kill", id).stdout.count("killed") == 2
    assert not lab.run("squeue", "-h")


def test_heterogeneous_parts_are_distinct(corral, lab):
    id = lab.run("sbatch", "--parsable", "-n1", ":", "-n1", "--wrap", "sleep 600", user="alice").strip()
    corral.wait(f"{id}+1", "Running")
    assert [job["id"] for job in corral.json("jobs")] == [f"{id}+0", f"{id}+1"]
    corral.cli("kill", id)
    assert not lab.run("squeue", "-h")


def test_each_run_of_a_requeued_job_keeps_its_history(corral, lab):
    id = start(corral)
    corral.await_job(id, lambda job: job["mem"])
    corral.cli("requeue", id)
    lab.run("scontrol", "update", f"JobId={id}", "StartTime=now")
    corral.wait(id, "Running")
    corral.await_job(id, lambda job: job["mem"])
    lab.run("scontrol", "requeue", id)
    corral.await_job(id, lambda job: job["state"] == "Waiting")
    first, second = corral.job(f"{id}~1"), corral.job(f"{id}~2")
    assert first["state"] == second["state"] == "Error" and first["resubmitted_as"] == id
    assert first["started"] < second["ended"] and first["mem_peak"] and second["mem_peak"]
    assert corral.json("history", f"{id}~1") and not corral.json("history", id)


def test_nodes_and_partitions(corral, lab):
    corral.cli("node", "drain", "n[1-2]", "--reason", "swap fan | $(x)")
    assert (node_field(lab, "n2", "StateLong"), node_field(lab, "n2", "Reason")) == (
        "drained",
        "swap fan | $(x)",
    )
    assert corral.node("n1")["drained"] and corral.node("n1")["reason"] == "swap fan | $(x)"
    corral.cli("node", "undrain", "n[1-2]")
    id = start(corral, "sleep 600", "-w", "n2", "--no-requeue")
    assert f"job {id}" in corral.cli("node", "state", "n2", "Dead", status=1).stderr
    corral.cli("node", "state", "n2", "Dead", "--kill-jobs", "--reason", "smoke")
    assert node_field(lab, "n2", "StateComplete").startswith("down")
    assert corral.wait(id)["scheduler_state"] == "NODE_FAIL"
    corral.cli("node", "state", "n2", "Alive")
    assert corral.node("n2")["state"] == "Alive"
    corral.cli("queue", "stop", "spare")
    assert lab.run("sinfo", "-h", "-p", "spare", "-o", "%a").strip() == "down"
    corral.cli("queue", "start", "spare")
    assert all(queue["started"] for queue in corral.json("queue", "list"))


def test_a_user_acts_with_their_own_rights(corral, lab, installed):
    id = start(corral, "sleep 600", "-t", "5")
    assert "Slurm refused" in corral.as_user("alice", installed, "set", id, "--time", "1h", status=1).stderr
    assert lab.field(id, "TimeLimit") == "5:00"
    corral.as_user("bob", installed, "kill", id, status=1)
    waiting = lab.submit("true", "--begin=now+1hour")
    corral.as_user("alice", installed, "hold", waiting)
    assert lab.field(waiting, "Reason") == "JobHeldUser"
    lab.run("scontrol", "hold", waiting)
    assert "Slurm refused" in corral.as_user("alice", installed, "resume", waiting, status=1).stderr
    corral.as_user("alice", installed, "kill", id)
    assert lab.state(id) == "CANCELLED"


def test_a_restart_adds_no_duplicates_and_catches_up(corral, lab):
    done, running = lab.submit("true"), start(corral)
    corral.wait(done)
    before = len(corral.json("jobs", "--all"))
    corral.down()
    lab.run("scancel", running)
    lab.wait_for_state(running, "CANCELLED")
    corral.attach()
    assert corral.job(running)["scheduler_state"] == "CANCELLED"
    assert len(corral.json("jobs", "--all")) == before


def test_private_data_stays_private(installed):
    with attached(SlurmLab("PrivateData=jobs,nodes")) as corral:
        hers = start(corral, "sleep 600", "-J", "secret")
        his = start(corral, user="bob")
        corral.cli("suspend", hers)

        def bob(*words, **options):
            return corral.as_user("bob", installed, *words, **options)

        assert [job["id"] for job in json.loads(bob("--json", "jobs", "--all").stdout)] == [his]
        assert all(event["job"] != hers for event in json.loads(bob("--json", "events").stdout))
        for command in ("job", "ps", "history", "logs", "kill"):
            assert "no job" in bob(command, hers, status=1).stderr
        assert "PrivateData" in bob("nodes", status=1).stderr
        assert len(corral.json("jobs")) == 2


def wrap(corral, program, script):
    """Puts a script before one of Slurm's commands on the server's PATH."""
    real = corral.lab.shell(f"command -v {program}").strip()
    path = corral.folder / "bin" / program
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/sh\n{script}\nexec {real} "$@"\n')
    path.chmod(0o755)
    corral.program = tuple(
        corral.lab.command("bash", "-c", f'PATH={path.parent}:$PATH exec "$@"', "-", *THIS_CHECKOUT)
    )


@needs_tmux
def test_unreadable_output_or_a_dead_controller_is_stale_data():
    with SlurmLab() as lab, Attached(lab) as corral:
        garble = corral.folder / "garble"
        wrap(corral, "squeue", f"[ -e {garble} ] && echo 'JOBID NAME' && exit")
        corral.environment |= {"SQUEUE_FORMAT": "%i", "SQUEUE_USERS": "bob", "SLURM_TIME_FORMAT": "relative"}
        id = start(corral.attach())
        with corral.console() as console:
            garble.touch()
            console.wait_for("cannot read the output of squeue")
            assert [job["id"] for job in corral.json("jobs")] == [id]
            corral.cli("kill", id, status=1)
            garble.unlink()
            console.wait_until_gone("data is stale")
            lab.shell("kill $(cat /run/slurmctld.pid)")
            console.wait_for("Slurm's data is stale")
            assert corral.job(id)["state"] == "Running"
            lab.shell("slurmctld >/dev/null 2>&1")
            console.wait_until_gone("data is stale")


def test_a_busy_cluster_gets_one_request_a_second():
    with SlurmLab("SchedulerParameters=batch_sched_delay=0") as lab, Attached(lab) as corral:
        calls = corral.folder / "calls"
        wrap(corral, "squeue", f"echo 1 >>{calls}")
        wrap(corral, "sinfo", f"echo 2 >>{calls}")
        began = time.monotonic()
        corral.attach()
        lab.submit("sleep 0.3", "--array=1-60")
        wait_until(lambda: not lab.run("squeue", "-h") and not corral.json("jobs"), timeout=150, every=2)
        assert sum(map(int, calls.read_text().split())) <= BURST + time.monotonic() - began
        assert [job["state"] for job in corral.json("jobs", "--all")] == ["Terminated"] * 60


def test_slow_kills_neither_flood_slurm_nor_stop_the_listings():
    with SlurmLab("KillWait=25") as lab, Attached(lab) as corral, ThreadPoolExecutor() as pool:
        calls = corral.folder / "calls"
        wrap(corral, "squeue", f'echo "$*" | grep -c -e --jobs= >>{calls}')
        corral.attach()
        stubborn = [start(corral, "trap '' TERM; echo ready; sleep 600", "-w", node) for node in lab.nodes]
        wait_until(lambda: all(corral.cli("logs", id, status=None).stdout for id in stubborn))
        calls.write_text("")
        assert all("killed" in done.stdout for done in pool.map(partial(corral.cli, "kill"), stubborn))
        reads = calls.read_text().split()
        assert reads.count("1") <= 22 and reads.count("0") >= 4  # of one job, and of all


def test_thousands_of_jobs_are_killed_at_once():
    """More than the ledger keeps in memory once they have ended."""
    with attached(SlurmLab()) as corral:
        corral.lab.queue_held_jobs(RECENT_JOBS + 200)
        wait_until(lambda: len(corral.json("jobs")) == RECENT_JOBS + 200, every=1)
        corral.cli("kill", "--where", "user:root")
        assert not corral.lab.run("squeue", "-h") and not corral.json("jobs")


def test_large_arrays_are_acted_on_task_by_task_and_whole():
    with attached(SlurmLab("MaxArraySize=60000\nMaxJobCount=100000")) as corral:
        lab = corral.lab
        array = lab.submit("true", "--array=0-49999:2", "--begin=now+1hour")
        answers = corral.cli("hold", *(f"{array}_{task}" for task in range(0, 4000, 4))).stdout
        assert answers.count("held (1 task)") == 1000
        assert lab.run("squeue", "-hr", "-o", "%r").count("JobHeld") == 1000
        corral.cli("kill", array)  # written out, its tasks are more than one argument can hold
        assert not lab.run("squeue", "-h")


def test_a_node_without_ssh_shows_the_schedulers_data():
    with SlurmLab() as lab, Attached(lab) as corral:
        lab.shell("kill $(cat /run/sshd-n2.pid)")
        id = start(corral.attach(), "sleep 600", "-w", "n2")
        node = wait_until(lambda: (node := corral.node("n2"))["link_error"] and node)
        assert (node["state"], node["mem_total"]) == ("Alive", 1536 * MIB)
        assert corral.job(id)["cpu"] is None
        assert "no agent on n2" in corral.cli("suspend", id).stdout


def test_jobs_without_cgroups_are_reported_not_shown_idle():
    with attached(SlurmLab("ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none")) as corral:
        job = corral.await_job(start(corral), lambda job: "not sampled" in job["reason"])
        assert job["cpu"] is None and not job["flags"]
        wait_until(lambda: "UNKNOWN_CGROUP_LAYOUT" in [event["type"] for event in corral.events()])
        assert "proctrack/cgroup" in corral.cli("doctor", status=None).stdout


def test_init_detects_slurm():
    with SlurmLab() as lab, Attached(lab) as corral:
        corral.cli("init")
        assert 'kind = "slurm"' in corral.home.config_file.read_text()
        assert [node["name"] for node in corral.up().json("nodes")] == ["n1", "n2"]
