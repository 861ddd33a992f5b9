"""Real sshd servers as separate nodes, each in its own network, mount, PID, IPC and UTS namespaces.

    @needs_sshd
    def test_something():
        with SshNodes(2) as nodes, Corral(nodes.config()) as corral:
            nodes["n1"].cut()

Nodes share this machine's files, /tmp included, but each has its own /etc, /run and /var/lib. They share
their users' homes, as with NFS. Besides root there are `alice`, and `admin`, who has `sudo -n`.

A pid that a node reports (`agent_pids`, `corral ps`) is of the node's namespace: never signal it from here.
Use `node.run("kill ...")`, or `node.kill_agent()`.
"""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import asyncssh
import pytest

from tests.support.machine import NAMESPACES, PATH, Machine, sh
from tests.support.vm import VmNode
from tests.support.waiting import wait_until

CONTROLLERS = {"cpuset", "cpuacct", "memory", "freezer", "pids", "devices"}


def _obstacle():
    if os.geteuid():
        return "sshd nodes need root"
    for program in ("sshd", "ip", "unshare", "nsenter", "sudo", "python3"):
        if not shutil.which(program, path=PATH):
            return f"sshd nodes need {program}"
    if subprocess.run(["unshare", *NAMESPACES, "--fork", "true"], capture_output=True).returncode:
        return "sshd nodes need namespaces"
    return None


OBSTACLE = _obstacle()
needs_sshd = pytest.mark.skipif(bool(OBSTACLE), reason=OBSTACLE or "")


def _hold(script, *namespaces):
    """Keeps namespaces alive until its input closes, so they go even if the test is killed."""
    holder = subprocess.Popen(
        ["unshare", *namespaces, "bash", "--norc", "-ec", f"{script}\necho ready; read -r"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={"PATH": PATH},
        cwd="/",
        start_new_session=True,
    )
    with holder.stdout:
        assert holder.stdout.readline() == b"ready\n", script
    return holder


def _release(holder):
    holder.stdin.close()
    holder.wait(60)


def _own_cgroups():
    """This process's cgroup in each hierarchy that an agent may use, by controller ("" for v2)."""
    mounts = {}
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        fields = line.split()
        if fields[-3] in ("cgroup", "cgroup2"):
            names = CONTROLLERS & set(fields[-1].split(",")) if fields[-3] == "cgroup" else {""}
            mounts |= dict.fromkeys(names, (fields[3], fields[4]))
    own = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, names, path = line.split(":", 2)
        for name in mounts.keys() & names.split(","):
            root, point = mounts[name]
            own[name] = Path(point, os.path.relpath(path, root))
    return {name: path for name, path in own.items() if os.access(path, os.W_OK)}


def _write_key(path):
    key = asyncssh.generate_private_key("ssh-ed25519")
    path.touch(0o600)
    path.write_bytes(key.export_private_key())
    return key.export_public_key().decode()


class SshNode(Machine):
    def __init__(self, lab, name, number):
        cgroups = {key: path / f"{lab.folder.name}-{name}" for key, path in _own_cgroups().items()}
        super().__init__(lab.folder / name, cgroups)
        self.name = name
        self.address = self.known_as = f"{lab.subnet}.{number + 1}"
        self.ssh_options = {"HostName": self.address}
        self._lab = lab
        self._port = f"port{number}"
        self._mac = f"02:00:00:00:00:{number:02x}"
        self._holder = None
        for part in ("etc", "work", "lib"):
            (self.folder / part).mkdir(parents=True)

    def cut(self):
        """Packets vanish, both ways, and nothing closes."""
        self._lab.in_hub(f"ip link set {self._port} nomaster")

    def restore(self):
        self._lab.in_hub(f"ip link set {self._port} master hub")
        self.signal_sshd(signal.SIGCONT)

    def replace_host_key(self):
        self.kill_sshd()
        self.public_key = _write_key(self.folder / "host_key")
        self.start_sshd()

    def reboot(self):
        """Loses processes, cgroups and /run, and gets a new boot id."""
        self.power_off()
        self.power_on()

    def power_on(self):
        for controller, path in self.cgroups.items():
            path.mkdir(exist_ok=True)
            for name in ("cpuset.cpus", "cpuset.mems") if controller == "cpuset" else ():
                (path / name).write_text((path.parent / name).read_text())
        layers = f"lowerdir={self._lab.folder}/etc:/etc,upperdir={self.folder}/etc,workdir={self.folder}/work"
        mounts = f"""
            mount -t overlay -o {layers} etc /etc
            mount --bind {self.folder}/lib /var/lib
            mount -t tmpfs -o mode=755,size=256m run /run
            mkdir /run/sshd
            cp /proc/sys/kernel/random/uuid /run/boot_id
            mount --bind /run/boot_id /proc/sys/kernel/random/boot_id
            {"mount -t tmpfs -o size=64m tmp /tmp" if self._lab.private_tmp else ""}
            echo {self.name} >/proc/sys/kernel/hostname"""
        self._holder = holder = _hold(mounts, *NAMESPACES, "--fork", "--mount-proc")
        self._init = int(Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text())
        self._lab.in_hub(
            f"ip link add {self._port} up master hub type veth "
            f"peer eth0 address {self._mac} netns {self._init}"
        )
        self.run(f"ip link set lo up; ip address add {self.address}/24 dev eth0; ip link set eth0 up")
        self.start_sshd()

    def power_off(self):
        if self._holder:
            self._lab.in_hub(f"ip link delete {self._port} || true")
            self._holder.stdin.close()
            wait_until(lambda: self._thaw() or self._holder.poll() is not None, every=0.01)
            self._holder = None
        for root in set(self.cgroups.values()):
            for folder, _, _ in os.walk(root, topdown=False):
                wait_until(lambda folder=folder: _removed(folder), f"{folder} to go")

    def _thaw(self):
        """On cgroup v1, a frozen process outlives SIGKILL."""
        for state in self.cgroups["freezer"].rglob("freezer.state") if "freezer" in self.cgroups else ():
            with suppress(OSError):
                state.write_text("THAWED")


def _removed(folder):
    with suppress(OSError):
        os.rmdir(folder)
    return not os.path.exists(folder)


class SshNodes:
    """Nodes n1…nN. With `trusted=False`, no known_hosts has their keys. `sshd` adds to sshd_config.

    With `vm`, the virtual machine lab is one more node, named "vm".
    """

    def __init__(self, count=2, *, user="root", trusted=True, sshd="", private_tmp=False, vm=False):
        self.names = [f"n{number}" for number in range(1, count + 1)] + ["vm"] * vm
        self.private_tmp = private_tmp
        self._user, self._trusted, self._sshd = user, trusted, sshd

    def __enter__(self):
        if OBSTACLE:
            pytest.skip(OBSTACLE)
        with ExitStack() as stack:
            self.folder = Path(tempfile.mkdtemp(prefix="corral-nodes-", dir="/var/tmp"))
            stack.callback(shutil.rmtree, self.folder)
            self.folder.chmod(0o755)
            self._hub = _hold("ip link add hub up type bridge", "--net")
            stack.callback(_release, self._hub)
            number = self._claim_subnet()
            stack.callback(self.in_hub, "ip link delete uplink")
            self.uids = {"alice": 52000 + 2 * number, "admin": 52001 + 2 * number}
            for uid in self.uids.values():
                stack.callback(shutil.rmtree, f"/tmp/corral-agent-{uid}", ignore_errors=True)
            self._nodes = {
                name: VmNode(self.folder / name) if name == "vm" else SshNode(self, name, index)
                for index, name in enumerate(self.names, 1)
            }
            self._write_node_files()
            self._write_client_files()
            stack.callback(self._each, lambda node: node.power_off())
            self._each(lambda node: node.power_on())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def __getitem__(self, name):
        return self._nodes[name]

    def __iter__(self):
        return iter(self._nodes.values())

    def config(self, cluster=""):
        """The start of a corral.toml. `cluster` adds lines to that section."""
        return (
            f'[cluster]\nnodes = {json.dumps(self.names)}\n{cluster}\n[ssh]\nconfig = "{self.ssh_config}"\n'
        )

    def home(self, user):
        return self.folder / "home" / user

    def in_hub(self, script):
        return sh(script, "nsenter", "-t", self._hub.pid, "--net")

    def _each(self, action):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(action, self))

    def _claim_subnet(self):
        """A link's name is unique on the machine, so holding it holds the subnet."""
        for number in ((os.getpid() + step) % 250 for step in range(250)):
            link = f"corral{number}"
            if not sh(
                f"ip link add {link} type veth peer uplink netns {self._hub.pid}", check=False
            ).returncode:
                self.subnet = f"198.18.{number}"
                sh(f"ip address add {self.subnet}.1/24 dev {link}; ip link set {link} up")
                self.in_hub("ip link set uplink up master hub")
                return number
        raise AssertionError("cannot make a veth link")

    def _write_node_files(self):
        for node in self:
            node.public_key = _write_key(node.folder / "host_key")
        self.key = self.folder / "key"
        public_key = _write_key(self.key)
        accounts = {"root": 0, **self.uids}
        for user, uid in accounts.items():
            (self.home(user) / ".ssh").mkdir(0o700, parents=True)
            (self.home(user) / ".ssh/authorized_keys").write_text(public_key)
            for path in (self.home(user), *self.home(user).rglob("*")):
                os.chown(path, uid, uid)

        def others(name):
            lines = Path("/etc", name).read_text().splitlines(keepends=True)
            return "".join(line for line in lines if line.partition(":")[0] not in accounts)

        files = {
            "passwd": "".join(f"{n}:*:{u}:{u}::{self.home(n)}:/bin/bash\n" for n, u in accounts.items())
            + others("passwd"),
            "group": "".join(f"{name}:x:{uid}:\n" for name, uid in accounts.items()) + others("group"),
            "shadow": "".join(f"{name}:*:::::::\n" for name in accounts) + others("shadow"),
            "hosts": "127.0.0.1 localhost\n" + "".join(f"{node.address} {node.name}\n" for node in self),
            "sudoers": "Defaults use_pty\nroot ALL=(ALL) ALL\nadmin ALL=(ALL) NOPASSWD: ALL\n",
        }
        (self.folder / "etc").mkdir()
        for name, text in files.items():
            (self.folder / "etc" / name).write_text(text)
            (self.folder / "etc" / name).chmod(0o400 if name in ("shadow", "sudoers") else 0o644)
        (self.folder / "sshd_config").write_text(f"{self._sshd}\nPidFile /run/listener.pid\nUsePAM no\n")

    def _write_client_files(self):
        self.known_hosts = self.folder / "known_hosts"
        self.known_hosts.write_text("".join(f"{n.known_as} {n.public_key}" for n in self if self._trusted))
        self.ssh_config = self.folder / "ssh_config"
        self.ssh_config.write_text(
            "".join(
                f"Host {node.name}\n"
                + "".join(f"  {key} {value}\n" for key, value in node.ssh_options.items())
                for node in self
            )
            + f"Host *\n  User {self._user}\n  IdentityFile {self.key}\n  IdentityAgent none\n"
            + f"  UserKnownHostsFile {self.known_hosts}\n  GlobalKnownHostsFile /dev/null\n  BatchMode yes\n"
            # The address goes with the link, so a server that outlives the nodes sends nothing elsewhere.
            + f"  BindAddress {self.subnet}.1\n"
        )
