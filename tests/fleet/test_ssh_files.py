"""ssh_config and known_hosts, checked against OpenSSH's own reading of them."""

import shutil
import subprocess

import asyncssh
import pytest

from backend.fleet.known_hosts import KnownHosts, key_text
from backend.fleet.ssh_config import find_route

pytestmark = pytest.mark.skipif(not shutil.which("ssh"), reason="needs OpenSSH's client")


def new_key():
    return asyncssh.generate_private_key("ssh-ed25519").convert_to_public()


@pytest.mark.parametrize("name", ["n1", "n7", "n50", "twin", "other"])
def test_a_config_with_a_block_for_each_node_reads_as_ssh_reads_it(tmp_path, name):
    (tmp_path / "more").write_text("Host n50\n Port 2250\n")
    blocks = "".join(f"Host n{n}\n  HostName 192.0.2.{n}\n  Port 22{n:02}\n" for n in range(1, 100))
    config = tmp_path / "config"
    config.write_text(
        f"Include {tmp_path}/more\nHost n? !n7\n User early\nhost=twin n7\n\tProxyJump gate\n{blocks}"
        "Match host 192.0.2.50\n User matched\nHost *\n User late\n Port 99\n"
    )
    shown = subprocess.run(["ssh", "-GF", config, name], capture_output=True, text=True, check=True).stdout
    expected = dict(line.split(" ", 1) for line in shown.splitlines())
    route = find_route(str(config), name)
    assert route.address == (expected["hostname"], int(expected["port"]))
    assert (route.user, route.jump) == (expected["user"], expected.get("proxyjump"))


def test_hashed_entries_ports_and_damaged_lines(tmp_path):
    plain, ported, path = new_key(), new_key(), tmp_path / "known_hosts"
    path.write_text(f"n1 {key_text(plain)}\n[n1]:2222 {key_text(ported)}\n")
    subprocess.run(["ssh-keygen", "-Hf", path], capture_output=True, check=True)
    assert "n1 " not in path.read_text()
    path.write_bytes(b"junk\n|1|broken x\n@odd a b\n\xff\xfe c\n" + path.read_bytes())
    known = KnownHosts(tmp_path / "own")
    assert known.find([path], "N1", 22).keys == [plain]
    assert known.find([path], "n1", 2222).keys == [ported]
    assert known.find([path, tmp_path / "missing"], "n2", 22).keys == []


def test_a_recorded_key_displaces_the_old_one_and_ssh_can_read_it(tmp_path):
    old, new, users = new_key(), new_key(), tmp_path / "known_hosts"
    users.write_text(f"n1,n2 {key_text(old)}\n")
    known = KnownHosts(tmp_path / "own")
    known.record({"n1": new_key(), "n3": old})
    known.record({"n1": new})
    assert [known.find([users], name, 22).keys for name in ("n1", "n2", "n3")] == [[new], [old], [old]]
    assert key_text(new) in subprocess.getoutput(f"ssh-keygen -F n1 -f {tmp_path}/own")
