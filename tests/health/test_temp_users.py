import os
import subprocess
import sys
from pathlib import Path

import pytest

PRIVATE = """
mount -t tmpfs -o size=64m changes "$0"; cd "$0"
for folder in /etc /var/log; do
    mkdir -p ".$folder/upper" ".$folder/work"
    mount -c -t overlay -o "lowerdir=$folder,upperdir=.$folder/upper,workdir=.$folder/work" private "$folder"
done
cd "$OLDPWD"; "$@"; exit $?
"""
SCENARIO = """
import os, pwd, shutil, subprocess
import pytest
from backend.agent.runtime import Refusal
from backend.agent.temp_users import HOLDS, SCRATCH, TempUsers

for folder in filter(os.path.isdir, (*SCRATCH, "/run")):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "private", folder], check=True)
UID, real = 62001, pwd.getpwnam("daemon")
n1, n2, stranger = (TempUsers(*names) for names in (("a", "n1"), ("a", "n2"), ("b", "n1")))
create = lambda users, job, uid=UID: users.create(job, uid, real.pw_uid, real.pw_gid)
exists = lambda: any(account.pw_uid == UID for account in pwd.getpwall())
shell = lambda script, uid: subprocess.run(script, shell=True, user=uid, cwd="/", check=True)

assert create(n1, "7") == create(n1, "7") == create(n2, "7")
made = pwd.getpwuid(UID)
assert (made.pw_gid, made.pw_dir, made.pw_shell) == (real.pw_gid, real.pw_dir, real.pw_shell)
for users, job, uid in ((stranger, "7", UID), (n1, "8", UID), (n1, "8", real.pw_uid), (n1, "8", 0)):
    with pytest.raises(Refusal, match="belongs to"):
        create(users, job, uid)
shell("mkdir /tmp/real; touch /tmp/real/file; ipcmk -S 1", real.pw_uid)
shell("mkdir /tmp/a; touch /tmp/a/b /dev/shm/c; ln -s /tmp/real /tmp/d", UID)
shell("ipcmk -Q; ipcmk -M 9; ipcmk -S 1", UID)
outside = subprocess.Popen(["sleep", "600"], user=UID, cwd="/")
stranger.prune(set())
n1.remove("7")
n2.prune({"7"})
assert exists()
n2.remove("7")
n2.remove("7")
assert not exists() and outside.wait() == -9 and not os.path.exists(HOLDS)
assert (os.listdir("/tmp"), os.listdir("/tmp/real"), os.listdir("/dev/shm")) == (["real"], ["file"], [])
assert [len(open(f"/proc/sysvipc/{kind}").readlines()) - 1 for kind in ("msg", "shm", "sem")] == [0, 0, 1]

create(n1, "9"), create(n2, "9")
shutil.rmtree(HOLDS)  # as a reboot does
n1.prune(set())
assert not exists()

subprocess.run(["/usr/sbin/useradd", "-r", "-u", str(UID), f"corral-{UID}-9"], check=True)
n1.remove("9"), n1.prune(set())
assert exists()
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_an_account_is_shared_removed_pruned_and_never_taken_over(tmp_path):
    private = ["unshare", "--mount", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command = [*private, "sh", "-ec", PRIVATE, str(tmp_path), sys.executable, "-c", SCENARIO]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
