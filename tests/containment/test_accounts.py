"""Temporary users and job keys, in namespaces where no change reaches the machine's own files."""

import glob
import os
import pwd
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from backend.agent.bootstrap import ROOT_STATE
from tests.containment.churn import churn
from tests.containment.node import STRANGER, refusal

TEMP_UID = 62000
PRIVATE = """
mount -t tmpfs -o size=256m changes "$0"; cd "$0"
for folder in /etc /var/lib /var/log /var/tmp /dev/shm /run /tmp; do
    mkdir -p ".$folder/upper" ".$folder/work"
    chmod --reference="$folder" ".$folder/upper"
    mount -c -t overlay -o "lowerdir=$folder,upperdir=.$folder/upper,workdir=.$folder/work" private "$folder"
done
cd "$OLDPWD"; INSIDE_PRIVATE_NAMESPACES=1 "$@"; exit $?
"""


@pytest.fixture
def rerun_privately(request, root, tmp_path):
    """Outside, runs the same test inside and returns True."""

    def rerun():
        if "INSIDE_PRIVATE_NAMESPACES" in os.environ:
            return False
        private = ["unshare", "--mount", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
        options = [
            "-q",
            "-m",
            "",
            "-pno:cacheprovider",
            "-ptimeout",
            "--confcutdir",
            str(Path(__file__).parent),
        ]
        test = [sys.executable, "-m", "pytest", *options, request.node.nodeid]
        environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [*private, "sh", "-ec", PRIVATE, str(tmp_path), *test]
        done = subprocess.run(command, cwd=request.config.rootpath, env=environment, capture_output=True)
        assert done.returncode == 0 and b"1 passed" in done.stdout, (done.stdout + done.stderr).decode()
        return True

    return rerun


def temporary_uids():
    return [account.pw_uid for account in pwd.getpwall() if TEMP_UID <= account.pw_uid < TEMP_UID + 1000]


def test_a_temporary_user_comes_and_goes_with_the_job(rerun_privately, new_node):
    if rerun_privately():
        return
    node, submitter = new_node("auto"), pwd.getpwnam("daemon")
    litter = "id -u; id -g; id -un; echo $USER; touch /tmp/litter-$(id -u) $TMPDIR/file; ipcmk -Q >/dev/null"
    real = node.run(litter, uid=submitter.pw_uid, gid=submitter.pw_gid)
    real.finish()
    job = node.run(litter, uid=submitter.pw_uid, gid=submitter.pw_gid, temp_uid=TEMP_UID)
    uid, gid, name, variable = job.finish().split()
    assert (int(uid), int(gid), name, variable) == (
        TEMP_UID,
        submitter.pw_gid,
        *[pwd.getpwuid(TEMP_UID)[0]] * 2,
    )
    node.agent.restart()
    node.tidy()
    node.assert_nothing_left()
    assert temporary_uids() == []
    assert glob.glob("/tmp/litter-*") == [f"/tmp/litter-{submitter.pw_uid}"]
    (queue,) = Path("/proc/sysvipc/msg").read_text().splitlines()[1:]
    assert int(queue.split()[7]) == submitter.pw_uid


def test_a_temporary_users_output_is_the_submitters(rerun_privately, new_node):
    if rerun_privately():
        return
    node, submitter = new_node("auto"), pwd.getpwnam("daemon")
    home = node.folder / "home"
    home.mkdir(mode=0o700)
    os.chown(home, submitter.pw_uid, submitter.pw_gid)
    spec = {"uid": submitter.pw_uid, "gid": submitter.pw_gid, "temp_uid": TEMP_UID}
    job = node.job(**spec).prepare()
    job.output = home / "out"
    job.start("grep Uid /proc/self/status; grep CapPrm /proc/self/status", directory=home, umask=0o077)
    assert job.finish().split() == ["Uid:", *[str(TEMP_UID)] * 4, "CapPrm:", "0" * 16]
    node.tidy()
    assert job.output.stat().st_uid == submitter.pw_uid
    refused = refusal(node.job(**spec).prepare().start, "true", output=node.folder / "roots")
    assert (refused.event, refused.message.endswith("Permission denied")) == ("USER_ERROR", True)


def test_an_account_that_corral_did_not_make_is_never_used_or_removed(rerun_privately, new_node):
    if rerun_privately():
        return
    node = new_node("auto")
    subprocess.run(
        ["/usr/sbin/useradd", "-MNl", "-u", str(TEMP_UID), "someone"], check=True, capture_output=True
    )
    assert refusal(node.job(uid=1, temp_uid=TEMP_UID).prepare).event == "CPUSET_ERROR"
    assert refusal(node.job(uid=STRANGER, temp_uid=TEMP_UID + 1).prepare).event == "USER_ERROR"
    assert temporary_uids() == [TEMP_UID]
    node.assert_nothing_left()


def test_a_reboot_leaves_no_account_and_no_folder(rerun_privately, new_node):
    if rerun_privately():
        return
    node = new_node("processes")
    node.job(uid=1, temp_uid=TEMP_UID).prepare()
    node.agent.kill()
    shutil.rmtree(node.agent.folder)  # as a reboot does
    node.agent.connect()
    assert (temporary_uids(), os.listdir(node.tmp)) == ([], [])


@pytest.mark.lab
@pytest.mark.timeout(900)
def test_500_jobs_leave_no_key_and_no_user(rerun_privately, new_node, tmp_path):
    if rerun_privately():
        return
    node, homes = new_node("auto", as_over_ssh=True), [Path("/var/tmp", name) for name in ("ann", "bob")]
    for uid, home in enumerate(homes, STRANGER):
        (home / ".ssh").mkdir(parents=True)
        (home / ".ssh/authorized_keys").write_text("# their own\n")
        subprocess.run(["/usr/sbin/groupadd", f"-g{uid}", home.name], check=True)
        subprocess.run(
            ["/usr/sbin/useradd", "-Ml", f"-u{uid}", f"-g{uid}", "-d", home, home.name], check=True
        )
        subprocess.run(["chown", "-R", home.name, home], check=True)
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True)
    key = {
        "private": (tmp_path / "key").read_text(),
        "public": (tmp_path / "key.pub").read_text(),
        "hosts": {},
    }
    node.job(uid=homes[0].stat().st_uid, key=key).prepare()
    assert key["public"].split()[1] in (homes[0] / ".ssh/authorized_keys").read_text()
    node.tidy()
    churn(
        node,
        500,
        seed=7,
        users=[home.stat().st_uid for home in homes],
        key=lambda number: key if number % 2 else None,
        temp_uid=lambda number: None if number % 5 else TEMP_UID + number,
    )
    node.assert_nothing_left()
    assert temporary_uids() == []
    assert glob.glob(f"{ROOT_STATE}/{node.agent.cluster}*@*") == []
    assert [(home / ".ssh/authorized_keys").read_text() for home in homes] == ["# their own\n"] * 2
