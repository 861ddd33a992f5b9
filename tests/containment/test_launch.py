"""How a job's command is started, and as whom."""

import grp
import os
import pwd
import stat

import pytest

from backend.agent.procfs import is_running
from tests.containment.node import STRANGER, python, refusal
from tests.support.waiting import wait_until


def test_a_job_runs_in_its_directory_and_environment(node):
    job = node.job(cpus=node.cpus[-1:], nodes=[["n1", 1, 1], ["n2", 2, 1]]).prepare()
    script = 'pwd; umask; echo "$WORD|$CORRAL_JOB_ID|$CORRAL_NODE|$CORRAL_CPUS|$HOME"; cat $CORRAL_NODEFILE'
    job.start(script + "; echo oops >&2", environment=["WORD=a=b c", "CORRAL_JOB_ID=forged"], umask=0o027)
    variables = f"a=b c|{job.id}|n1|{node.cpus[-1]}|"
    assert job.finish().splitlines() == [str(node.work), "0027", variables, "n1", "n2", "n2", "oops"]


def test_arguments_and_variables_are_bytes(node):
    job = node.job().prepare()
    job.start(["sh", "-c", 'printf %s "$1$ODD"', "sh", b"\xff\n"], environment=[b"ODD=\xfe"]).finish()
    assert job.output.read_bytes() == b"\xff\n\xfe"


@pytest.mark.parametrize(("script", "status"), [("exit 3", 3), ("kill -SEGV $$", 139)])
def test_the_exit_status_is_reported_and_kept(node, script, status):
    job = node.run(f"ulimit -c 0; {script}")
    report = job.report()
    assert (report["what"], report["exit_status"]) == ("exited", status)
    assert job.end()["exit_status"] == status
    assert job.end() == job.end()


def test_a_job_inherits_no_descriptor_signal_or_priority(node):
    job = node.run(["sleep", "600"])
    (pid,) = wait_until(lambda: [row[0] for row in node.call("processes", label=job.id)])
    with open(f"/proc/{pid}/status") as file:
        status = dict(line.rstrip("\n").split(":\t", 1) for line in file if ":\t" in line)
    assert int(status["SigBlk"], 16) == 0
    assert int(status["SigIgn"], 16) & 0x7FFFFFFF == 0  # the C library keeps the next two for itself
    wait_until(lambda: sorted(os.listdir(f"/proc/{pid}/fd")) == ["0", "1", "2"])
    assert os.getsid(pid) == pid
    assert os.getpriority(os.PRIO_PROCESS, pid) >= 0


def test_a_job_runs_as_its_submitter(node, root):
    members = [name for group in grp.getgrall() for name in group.gr_mem if name != "root"]
    account = pwd.getpwnam(
        next((user.pw_name for user in pwd.getpwall() if user.pw_name in members), "daemon")
    )
    job = node.run("id -u; id -g; id -G; stat -c '%u %a' $TMPDIR", uid=account.pw_uid, gid=account.pw_gid)
    uid, gid, groups, tmpdir = job.finish().splitlines()
    assert (int(uid), int(gid), tmpdir) == (account.pw_uid, account.pw_gid, f"{uid} 700")
    assert set(map(int, groups.split())) == set(os.getgrouplist(account.pw_name, account.pw_gid))
    assert job.output.stat().st_uid == account.pw_uid


def test_output_and_directory_get_only_the_users_rights(node, root):
    private = node.work / f"private-{node.driver}"
    private.mkdir(0o700)
    (private / "secret").write_text("kept")
    link = node.work / f"link-{node.driver}"
    link.symlink_to(private / "secret")
    os.lchown(link, STRANGER, STRANGER)
    for where in ({"output": link}, {"directory": private}):
        job = node.job(uid=STRANGER).prepare()
        refused = refusal(job.start, "echo overwritten", **where)
        assert refused.event == "USER_ERROR"
        assert "Permission denied" in refused.message
        job.end("a note")
    assert (private / "secret").read_text() == "kept"


def test_a_note_goes_to_the_file_that_the_job_opened_not_to_its_path(node, root):
    target = node.work / f"target-{node.driver}"
    target.write_text("kept")
    job = node.job(uid=STRANGER).prepare()
    job.start(f"mv {job.output} {job.output}.moved; ln -s {target} {job.output}").report()
    job.end("killed by alice")
    assert target.read_text() == "kept"
    assert job.output.with_suffix(".out.moved").read_text() == "corral: killed by alice\n"


def test_a_users_mistakes_are_named(node):
    script, unread = node.work / f"script-{node.driver}", node.work / f"fifo-{node.driver}"
    script.write_text("#!/no/such/shell\n")
    script.chmod(0o755)
    os.mkfifo(unread)
    for command, where, words in [
        (["no-such-command"], {}, "cannot run no-such-command: no such command"),
        ([str(script)], {}, "its interpreter does not exist"),
        (["/etc/passwd"], {}, "cannot run /etc/passwd: Permission denied"),
        (["true"], {"directory": "/no/such"}, "cannot enter the directory /no/such: No such file"),
        (["true"], {"output": "/no/such/out"}, "cannot write the output file /no/such/out"),
        (["true"], {"output": unread}, "cannot write the output file"),
        (["true", "a\0b"], {}, "null byte"),
    ]:
        job = node.job().prepare()
        for _ in range(2):
            refused = refusal(job.start, command, **where)
            assert refused.event == "USER_ERROR"
            assert words in refused.message
        assert where or words in job.text()
        assert job.end()["exit_status"] is None


def test_a_script_without_an_interpreter_line_runs_in_sh(node):
    script = node.work / f"plain-{node.driver}"
    script.write_text('echo "$1"\n')
    script.chmod(0o755)
    assert node.run([str(script), "hello"]).finish() == "hello\n"


def test_repeated_requests_run_the_command_once(node):
    job = node.job().prepare().prepare()
    job.spec["nodes"] = [["n1", 1, 1], ["spare", 1, 1]]
    job.prepare()
    count = node.work / f"count-{node.driver}"
    script = f"cat $CORRAL_NODEFILE >> {count}"
    launches = [
        node.agent.request("start", job=job.id, launch=job.launch(script), output=str(job.output))
        for _ in range(3)
    ]
    for launch in launches:
        launch.result()
    job.finish()
    job.prepare().start(script)
    assert count.read_text() == "n1\nspare\n"


def test_an_ended_job_cannot_come_back(node):
    job, unseen = node.job().prepare(), node.job()
    job.end()
    assert "ending" in refusal(job.start, "true").message
    job.forget()
    assert unseen.end() == {"usage": {}, "tasks": [], "exit_status": None, "failures": []}
    for late in (job, unseen):
        assert "has ended" in refusal(late.prepare).message


def test_an_id_is_never_a_path(node):
    assert "not a job's id" in refusal(node.call, "prepare", **{**node.job().spec, "job": "../x"}).message


def test_what_a_command_leaves_behind_dies_without_the_server(node):
    job = node.run("setsid sleep 600 & echo $!")
    (pid,) = job.printed_pids(1)
    job.finish()
    wait_until(lambda: not is_running(pid))


def test_tmpdir_goes_with_the_job_and_nothing_else_does(node):
    outside = node.work / f"outside-{node.driver}"
    outside.mkdir()
    (outside / "file").write_text("kept")
    mode = stat.S_IMODE(outside.stat().st_mode)
    litter = f"""
import os
os.chdir(os.environ["TMPDIR"]); print(os.getcwd())
os.symlink({str(outside)!r}, "link")
os.makedirs("closed/inner"); os.chmod("closed/inner", 0); os.chmod("closed", 0)
for _ in range(1100):
    os.mkdir("deep"); os.chdir("deep")
"""
    job = node.run(python(litter))
    tmpdir = job.finish().strip()
    assert job.end()["failures"] == []
    assert not os.path.exists(tmpdir)
    assert ((outside / "file").read_text(), stat.S_IMODE(outside.stat().st_mode)) == ("kept", mode)


def test_an_agent_without_root_runs_only_its_own_users_jobs(new_node, root):
    as_user = ["setpriv", f"--reuid={STRANGER}", f"--regid={STRANGER}", "--clear-groups"]
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]  # wherever the code lies
    node = new_node("auto", popen={"prefix": as_user + reading})
    assert (node.driver, node.hardware["agent_uid"]) == ("processes", STRANGER)
    refused = refusal(node.job(uid=0).prepare)
    assert (refused.event, "not root" in refused.message) == ("USER_ERROR", True)
    job = node.run("id -u; mkdir -p $TMPDIR/a/b; chmod 0 $TMPDIR/a/b $TMPDIR/a $TMPDIR", uid=STRANGER)
    assert job.finish() == f"{STRANGER}\n"
    node.tidy()
    node.assert_nothing_left()


def test_a_job_does_not_share_the_agents_session_keyring(node, root):
    if os.uname().machine != "x86_64":
        pytest.skip("knows the number of keyctl on x86-64 only")
    probe = python("import ctypes; print(ctypes.CDLL(None).syscall(250, 0, ctypes.c_long(-3), 0))")
    first, second = node.run(probe).finish(), node.run(probe).finish()
    if first == "-1\n":
        pytest.skip("needs a kernel with keyrings")
    assert first != second
