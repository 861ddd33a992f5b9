"""Edits of a user's authorized_keys, by the real program."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backend.agent.keys import authorized_keys
from backend.agent.keys.authorized_keys import add, remove, stale_test, tag

OWN = b'# mine\r\nfrom="10.*" ssh-rsa AAAAown \xff\n\nrestrict,pty ssh-ed25519 AAAAmore corral-job\n'


def line(job, node="n1", cluster="c"):
    return (
        f'restrict,pty,command="x {"y" * int(job)}" ssh-ed25519 KEY{cluster}{job}= {tag(cluster, job, node)}'
    )


def edit(path, job, adding, node="n1", live=None, **ids):
    request = {"path": str(path), "cluster": "c", "node": node, "live": live or [job], "uid": os.geteuid()}
    request |= {"add": line(job, node), "remove": None} if adding else {"add": None, "remove": f"KEYc{job}="}
    command = [sys.executable, "-IS", authorized_keys.__file__]
    return subprocess.run(command, input=json.dumps(request | ids), capture_output=True, text=True)


def active(path):
    lines = path.read_bytes().splitlines(keepends=True)
    return [text for text in lines if not text.startswith(authorized_keys.VACANT)]


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["add", "remove", "user"]), st.sampled_from("1239"))))
def test_any_order_of_edits_keeps_the_users_lines(tmp_path_factory, steps):
    path = tmp_path_factory.mktemp("ssh") / "authorized_keys"
    path.write_bytes(own := OWN)
    live = set()
    for step, job in steps:
        if step == "add":
            live.add(job)
            add(str(path), line(job).encode(), stale_test("c", "n1", [*live], None))
        elif step == "remove":
            live.discard(job)
            remove(str(path), stale_test("c", "n1", [*live], f"KEYc{job}="))
        else:
            own += b"ssh-rsa AAAAnew\n"
            path.write_bytes(path.read_bytes() + b"ssh-rsa AAAAnew\n")
        assert b"".join(text for text in active(path) if b"KEYc" not in text) == own
        assert sorted(text.decode().rstrip() for text in active(path) if b"KEYc" in text) == sorted(
            map(line, live)
        )


def test_the_file_ends_as_it_began(tmp_path):
    (real := tmp_path / "real").write_bytes(OWN)
    real.chmod(0o640)
    (path := tmp_path / "authorized_keys").symlink_to(real)
    absent = tmp_path / ".ssh" / "authorized_keys"
    for adding in (True, False):
        for target in (path, absent):
            assert edit(target, "1", adding).returncode == 0
            assert (target.exists() and b"KEYc1" in target.read_bytes()) == adding
    assert path.is_symlink() and real.read_bytes() == OWN and real.stat().st_mode & 0o777 == 0o640
    assert not absent.exists()


def test_only_this_nodes_dead_jobs_are_pruned(tmp_path):
    path = tmp_path / "authorized_keys"
    kept = [line("2"), line("3", node="n2"), line("4", cluster="other")]
    path.write_text("\n".join([line("9"), *kept]))
    edit(path, "1", True, live=["1", "2"])
    assert {text.decode().rstrip() for text in active(path)} == {*kept, line("1")}


def test_nodes_that_share_a_home_and_its_user_edit_at_once(tmp_path):
    path = tmp_path / "authorized_keys"
    path.write_text("ssh-rsa first\n")

    def node(number):
        for adding in (True, False, True, False):
            assert edit(path, str(number % 3), adding, node=f"n{number}").returncode == 0

    added = 0
    with ThreadPoolExecutor(6) as pool:
        work = [pool.submit(node, number) for number in range(6)]
        while not all(future.done() for future in work) and added < 20_000:
            with open(path, "a") as file:
                file.write(f"ssh-rsa {added}\n")
            added += 1
        for future in work:
            future.result()
    assert active(path) == [b"ssh-rsa first\n", *(b"ssh-rsa %d\n" % number for number in range(added))]


@pytest.mark.parametrize("writes", range(4))
def test_a_crash_between_writes_never_leaves_a_key_unrestricted(tmp_path, monkeypatch, writes):
    path = tmp_path / "authorized_keys"
    path.write_bytes(line("9").encode() + b"\n" + OWN)
    budget, pwrite = iter(range(writes)), os.pwrite

    def crashing(fd, data, offset):
        if next(budget, None) is None:
            pwrite(fd, data[: len(data) // 2], offset)
            raise SystemExit
        return pwrite(fd, data, offset)

    monkeypatch.setattr(os, "pwrite", crashing)
    with pytest.raises(SystemExit):
        add(str(path), line("1").encode(), stale_test("c", "n1", ["1"], None))
    first, _, rest = path.read_bytes().partition(b"\n")
    assert rest == OWN and (first.startswith(b"#") or first.decode() == line("9"))
