"""The fleet against real sshd servers."""

import asyncio
import os
import socket
import subprocess
import time

import pytest

from backend.config.home import Home
from backend.config.schema import Config
from backend.fleet.fleet import Unreachable
from backend.fleet.link import SILENCE_SECONDS
from backend.fleet.probe import NOT_ROOT, probe
from tests.fleet.harness import NotingFleet
from tests.fleet.parts import other_version
from tests.support.corral import Corral
from tests.support.sshd import SshNodes, needs_sshd
from tests.support.waiting import eventually, wait_until

pytestmark = needs_sshd


def prepend(path, text):
    path.write_text(text + path.read_text())


def agent_files(node):
    return node.run(
        "find /run /var/lib /tmp/corral-agent-$(id -u alice) ~alice -path '*corral-agent*' || :"
    ).stdout


@pytest.mark.parametrize("user", ["root", "admin", "alice"])
async def test_the_agent_is_root_where_it_can_be_and_leaves_nothing(tmp_path, user):
    with SshNodes(1, user=user) as nodes:
        fleet = NotingFleet(tmp_path, nodes.names, nodes.ssh_config)
        assert await probe(fleet.config, Home(tmp_path), ["n1"]) == {
            "n1": NOT_ROOT if user == "alice" else None
        }
        assert not agent_files(nodes["n1"])
        async with fleet.running():
            assert await fleet.shell("n1", "whoami") == ("alice\n" if user == "alice" else "root\n")
            assert any("login user" in warning for warning in fleet.warnings("n1")) == (user == "alice")
            (address,) = [line for line in agent_files(nodes["n1"]).split() if line.endswith("agent.sock")]
            assert nodes["n1"].run(f"stat {address}", user="admin", check=False).returncode
        await eventually(lambda: not nodes["n1"].pids("corral-agent"))
        assert not agent_files(nodes["n1"])


async def test_a_root_agent_is_not_doubled_when_sudo_is_lost(tmp_path):
    with SshNodes(1, user="admin") as nodes:
        async with NotingFleet(tmp_path, nodes.names, nodes.ssh_config).running(stop_agents=False) as fleet:
            await fleet.all_connected()
            nodes["n1"].run("sed -i /admin/d /etc/sudoers")
            nodes["n1"].kill_agent()
            await eventually(lambda: "restore the sudo rule" in (fleet.error("n1") or ""))


async def test_noise_from_the_login_shell_is_skipped(tmp_path):
    with SshNodes(1) as nodes:
        noise = r"printf '\033[31m{welcome\xff'; echo oops >&2; seq 50000 | tr -d '\n'"
        (nodes.home("root") / ".bashrc").write_text(noise)
        async with NotingFleet(tmp_path, nodes.names, nodes.ssh_config).running() as fleet:
            assert await fleet.shell("n1", "hostname") == "n1\n"


async def test_each_failure_to_connect_names_its_cause(tmp_path):
    with SshNodes(3) as nodes:
        nodes["n1"].kill_sshd()
        prepend(nodes.ssh_config, "Host n2\n User nobody\n")
        fleet = NotingFleet(tmp_path, nodes.names, nodes.ssh_config, python="/opt/python3")
        async with fleet.running():
            assert await fleet.failure("n1") == "connection refused (port 22)"
            assert "accepts no key for nobody" in await fleet.failure("n2")
            assert await fleet.failure("n3") == "it has no /opt/python3; install it, or set cluster.python"
            assert await probe(fleet.config, Home(tmp_path), nodes.names) == dict(fleet.losses)
            assert set(await fleet.stop_agents()) == set(nodes.names)


async def test_lost_links_are_noticed_and_mended_and_nothing_else_is_an_alarm(tmp_path):
    with SshNodes(4) as nodes:
        cut, stalled, killed, busy = nodes
        async with NotingFleet(tmp_path, nodes.names, nodes.ssh_config).running() as fleet:
            await fleet.all_connected()
            pids = fleet.agent_pids
            time.sleep(SILENCE_SECONDS + 0.2)  # the server's loop stalls
            hog = "for n in 1 2 3 4 5 6; do sh -c 'while :; do :; done' & done; wait"
            load = asyncio.create_task(fleet.call(busy.name, "run", {"command": hog, "timeout": 4.5}))
            await fleet.call(cut.name, "clock")
            assert not fleet.losses
            cut.cut()
            stalled.stall()
            killed.kill_sshd()
            with pytest.raises(Unreachable, match="no answer for 4 s") as lost:
                await fleet.call(cut.name, "clock")
            assert lost.value.sent
            assert await fleet.failure(stalled.name) == "no answer for 4 s"
            assert (await load)["timed_out"]
            cut.restore()
            stalled.restore()
            killed.start_sshd()
            fleet.retry_now()
            await fleet.all_connected()
            assert fleet.agent_pids == pids
            assert {node for node, _ in fleet.losses} == {cut.name, stalled.name, killed.name}


async def test_thirty_connections_and_commands_at_once_wait_their_turn(tmp_path):
    """The one sshd has default limits, and its ten slots for logins are full at first."""
    with SshNodes(1, sshd="MaxStartups 10:100:10") as nodes:
        node, names = nodes["n1"], [f"alias{number}" for number in range(30)]
        prepend(nodes.ssh_config, f"Host alias*\n HostName {node.address}\n")
        idlers = [socket.create_connection((node.address, 22)) for _ in range(10)]
        assert all(idler.recv(4) == b"SSH-" for idler in idlers)
        async with NotingFleet(tmp_path, ["n1"], nodes.ssh_config).running() as fleet:
            probing = asyncio.create_task(probe(fleet.config, Home(tmp_path), names))
            await eventually(lambda: "MaxStartups" in (node.folder / "log").read_text())
            for idler in idlers:
                idler.close()
            assert await probing == dict.fromkeys(names)
            assert await asyncio.gather(*(fleet.shell("n1", "echo hi") for _ in names)) == ["hi\n"] * 30
            assert not fleet.losses


async def test_host_keys_are_trusted_only_when_asked(tmp_path):
    with SshNodes(1, trusted=False) as nodes:
        node = nodes["n1"]
        prepend(nodes.ssh_config, "StrictHostKeyChecking no\n")
        async with NotingFleet(tmp_path, nodes.names, nodes.ssh_config).running() as fleet:
            assert await fleet.failure("n1") == "its host key is unknown; run `corral node trust n1`"
            assert "Accepted" not in (node.folder / "log").read_text()
            assert await fleet.trusted(["n1"]) == {"n1": (True, "now trusted")}
            assert fleet.connected("n1")
            assert await fleet.trusted(["n1"]) == {"n1": (True, "already trusted")}

            node.replace_host_key()
            await eventually(lambda: "has changed" in (fleet.error("n1") or ""))
            assert "corral node trust --force n1" in fleet.error("n1")
            assert not (await fleet.trusted(["n1"]))["n1"][0]
            assert await fleet.trusted(["n1"], force=True) == {"n1": (True, "replaced the old key")}
            await fleet.all_connected()

            nodes.known_hosts.write_text(f"@revoked * {node.public_key}")
            assert await probe(fleet.config, Home(tmp_path), ["n1"]) == {"n1": "its host key is revoked"}
            assert not (await fleet.trusted(["n1"], force=True))["n1"][0]


async def test_nodes_behind_a_jump_host_share_one_connection_to_it(tmp_path):
    with SshNodes(3, trusted=False) as nodes:
        gate = nodes["n3"]
        prepend(nodes.ssh_config, "Host n1 n2\n ProxyJump admin@n3:22\n")
        async with NotingFleet(tmp_path, ["n1", "n2"], nodes.ssh_config).running() as fleet:
            assert (
                await fleet.failure("n1")
                == "jump host n3: its host key is unknown; run `corral node trust n1`"
            )
            assert await fleet.trusted(["n1", "n2"]) == dict.fromkeys(nodes.names, (True, "now trusted"))
            await fleet.all_connected()
            assert (gate.folder / "log").read_text().count("Accepted publickey for admin") == 1
            assert (
                f"Accepted publickey for root from {gate.address}" in (nodes["n1"].folder / "log").read_text()
            )
            gate.kill_sshd()
            assert "jump host n3" in await fleet.failure("n1")
            gate.start_sshd()
            await fleet.all_connected()


@pytest.mark.parametrize("only", ["yes", "no"])
async def test_an_encrypted_key_is_used_through_the_ssh_agent(tmp_path, only):
    with SshNodes(1) as nodes, subprocess.Popen(["ssh-agent", "-Da", nodes.folder / "agent"]) as agent:
        try:
            wait_until((nodes.folder / "agent").exists)
            subprocess.run(
                ["ssh-add", nodes.key], env={**os.environ, "SSH_AUTH_SOCK": f"{nodes.folder}/agent"}
            )
            subprocess.run(["ssh-keygen", "-p", "-a1", "-N", "passphrase", "-f", nodes.key], check=True)
            settings = (
                f"IdentityAgent {nodes.folder}/agent\nIdentitiesOnly {only}\nIdentityFile /no/such/key\n"
            )
            prepend(nodes.ssh_config, settings)
            config = NotingFleet(tmp_path, [], nodes.ssh_config).config
            assert await probe(config, Home(tmp_path), ["n1"]) == {"n1": None}
        finally:
            agent.kill()


async def test_the_users_own_files_certificates_and_a_proxy_command(tmp_path, monkeypatch):
    """With no ssh.config: a default key that only a certificate makes good, and a host known by its CA."""
    with SshNodes(
        1, sshd="TrustedUserCAKeys /var/lib/ca.pub\nHostCertificate /var/lib/host-cert.pub"
    ) as nodes:
        node, ssh = nodes["n1"], tmp_path / ".ssh"
        ssh.mkdir()
        (node.folder / "lib/host.pub").write_text(node.public_key)
        keygen = f"""ssh-keygen -t ed25519 -N '' -f ca; ssh-keygen -t ecdsa -N '' -f {ssh}/id_ecdsa
            ssh-keygen -s ca -I user -n root {ssh}/id_ecdsa.pub; ssh-keygen -s ca -I host -h -n n1 host.pub"""
        node.run(f"cd /var/lib; {keygen}")
        node.kill_sshd()
        node.start_sshd()
        (ssh / "known_hosts").write_text(f"@cert-authority n* {(node.folder / 'lib/ca.pub').read_text()}")
        hop = f"ssh -F {nodes.ssh_config} -W localhost:22 -o HostKeyAlgorithms=ssh-ed25519 %n"
        (ssh / "config").write_text(f"Host n1\n ProxyCommand {hop}\n")
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
        assert await probe(Config(), Home(tmp_path), ["n1"]) == {"n1": None}


def test_a_new_version_replaces_agents_without_disturbing_jobs(tmp_path):
    with SshNodes(2) as nodes, Corral(nodes.config()) as corral:
        corral.up()
        job = corral.start("--nodes", 2, "--", "sh", "-c", "until [ -e go ]; do sleep 0.1; done; exit 7")
        corral.cli("suspend", job)
        old = corral.json("status")["agent_pids"]
        cluster_id = next(nodes["n1"].path("/run/corral-agent").iterdir()).name.removesuffix("-n1")
        corral.down()

        async def upgrade():
            package = other_version(tmp_path, "# newer\n")
            fleet = NotingFleet(
                tmp_path, nodes.names, nodes.ssh_config, package=package, cluster_id=cluster_id
            )
            async with fleet.running(stop_agents=False):
                await fleet.all_connected()
                return fleet.agent_pids

        assert not set(asyncio.run(upgrade()).items()) & set(old.items())
        corral.up()
        assert corral.job(job)["state"] == "Suspended"
        corral.cli("resume", job)
        (corral.work / "go").touch()
        assert corral.wait(job)["exit_status"] == 7
