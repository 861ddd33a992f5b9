"""The launcher: joins its standard input and output to the node's agent, starting or replacing it first.

This file travels alone, ahead of the package, so it imports nothing from it. It reads one line of `Order`,
and answers with lines of `MARKER WORD [TEXT]`:

    again    it has become root through sudo; send this file and the order once more
    code     send the package: its length on a line, then its bytes
    ready    the agent has the descriptors; from here on, the two speak `protocol`
    failed   with the reason

A launcher must be able to replace an agent of any version. So the names of the socket and the lock, and
what is said on that socket (a digest with two descriptors; then ACCEPTED, or the agent exits), stay fixed.
"""

from __future__ import annotations

import fcntl
import json
import os
import signal
import socket
import stat
import struct
import sys
import time
from contextlib import suppress
from typing import TypedDict

SOCKET = "agent.sock"
LOCK = "agent.lock"
LOG = "agent.log"
ACCEPTED = b"+"
ROOT_RUNTIME = "/run/corral-agent"
ROOT_STATE = "/var/lib/corral-agent"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
ENTRY = "import sys; sys.path.insert(0, sys.argv[1]); from backend.agent.main import main; main()"


class Order(TypedDict):
    marker: str
    cluster: str
    node: str
    digest: str  # of the agent's code
    sudo: list[str] | None  # the interpreter's arguments for running this file again
    folder: str | None  # for a local agent: where it keeps its files
    code: str | None  # for a local agent: where the package already is
    systemd: bool
    patience: float  # seconds until a resident agent that does not answer is killed


class Failure(Exception):
    pass


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def agent_name(cluster: str, node: str) -> str:
    """Fit for a folder and a systemd unit, and different for different nodes."""
    return "".join(
        chr(byte) if byte < 128 and (chr(byte).isalnum() or chr(byte) in "-_.") else f":{byte:02x}"
        for byte in f"{cluster}-{node}".encode()
    )


def runtime_base(uid: int) -> str:
    """A user's XDG_RUNTIME_DIR would vanish at logout."""
    return f"/tmp/corral-agent-{uid}" if uid else ROOT_RUNTIME


def short_path(folder_fd: int, name: str) -> str:
    """A socket's address holds only 107 bytes."""
    return f"/proc/self/fd/{folder_fd}/{name}"


def own_folder(path: str, mode: int) -> None:
    """Makes the folder, and refuses one that somebody else has put there."""
    os.makedirs(path, mode, exist_ok=True)
    found = os.lstat(path)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise Failure(f"{path} is not a folder of uid {os.geteuid()}; remove it")
    if stat.S_IMODE(found.st_mode) != mode:
        os.chmod(path, mode)


def resident_pid(folder: str) -> int | None:
    """Who holds the agent's lock. Not for the agent itself: closing the file would release it."""
    try:
        with open(os.path.join(folder, LOCK), "rb") as lock:
            answer = fcntl.fcntl(lock, fcntl.F_GETLK, struct.pack("hhqqi", fcntl.F_WRLCK, 0, 0, 0, 0))
    except OSError:
        return None
    kind, *_, pid = struct.unpack("hhqqi", answer)
    return None if kind == fcntl.F_UNLCK else int(pid)


class Launcher:
    def __init__(self, order: Order) -> None:
        self.order = order
        self.name = agent_name(order["cluster"], order["node"])
        if order["folder"]:
            self.folder = os.path.join(order["folder"], self.name)
            self.state = os.path.join(order["folder"], "state", self.name)
        else:
            self.folder = os.path.join(runtime_base(os.geteuid()), self.name)
            user_state = os.path.expanduser("~/.local/state/corral-agent")
            self.state = os.path.join(user_state if os.geteuid() else ROOT_STATE, self.name)

    def say(self, word: str) -> None:
        os.write(1, f"\n{self.order['marker']} {word}\n".encode(errors="replace"))

    def run(self) -> None:
        os.umask(0o022)
        os.chdir("/")
        if not self.order["folder"]:
            self.become_root()
            own_folder(os.path.dirname(self.folder), 0o711)
        own_folder(self.folder, 0o700)
        folder_fd = os.open(self.folder, os.O_RDONLY)
        address = short_path(folder_fd, SOCKET)
        with open(os.path.join(self.folder, "launcher.lock"), "wb") as turn:
            fcntl.lockf(turn, fcntl.LOCK_EX)
            holder = self.join_resident(address) or self.start_agent(address)
        self.say("ready")
        if not self.order["folder"]:
            # sshd closes the session's input when this process ends, so something small stays behind.
            holder.settimeout(None)
            os.dup2(holder.fileno(), 0)
            os.execvpe("cat", ["cat"], {"PATH": f"{SYSTEM_PATH}:{os.environ.get('PATH', '')}"})

    def become_root(self) -> None:
        """Never starts a second agent beside one that has the node's jobs under another user."""
        if os.geteuid() == 0 or resident_pid(self.folder):
            return
        if self.order["sudo"]:
            import subprocess

            sudo = ["sudo", "-n", sys.executable]
            with suppress(FileNotFoundError):
                probe = subprocess.run([*sudo, "-ISc", ""], stdin=subprocess.DEVNULL, capture_output=True)
                if probe.returncode == 0:
                    self.say("again")
                    os.execvp("sudo", [*sudo, *self.order["sudo"]])
        if os.path.exists(os.path.join(ROOT_RUNTIME, self.name)):
            raise Failure("its agent runs as root, which `sudo -n` no longer gives; restore the sudo rule")

    def hand_over(self, address: str, timeout: float | None) -> socket.socket | None:
        holder = socket.socket(socket.AF_UNIX)
        holder.settimeout(timeout)
        with suppress(OSError):
            holder.connect(address)
            socket.send_fds(holder, [self.order["digest"].encode()], [0, 1])
            if holder.recv(1) == ACCEPTED:
                return holder
        holder.close()
        return None

    def join_resident(self, address: str) -> socket.socket | None:
        """Returns the accepted connection, or nothing once there is no agent."""
        pid = resident_pid(self.folder)
        if pid is None:
            return None
        kill_at = time.monotonic() + self.order["patience"]
        holder = self.hand_over(address, self.order["patience"])
        while not holder and resident_pid(self.folder) == pid:
            if time.monotonic() > kill_at + 5 or pid <= 0:
                raise Failure(f"its agent (pid {pid}) does not answer and cannot be killed")
            if time.monotonic() > kill_at:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.005)
        return holder

    def start_agent(self, address: str) -> socket.socket:
        import pwd
        import subprocess

        self.forget_last_boot()
        code = self.order["code"] or self.install_code()
        # glibc would give each thread a heap of its own, which it never gives back.
        environment = {"PATH": SYSTEM_PATH, "LANG": "C.UTF-8", "MALLOC_ARENA_MAX": "1"}
        with suppress(KeyError):
            account = pwd.getpwuid(os.geteuid())
            environment.update(HOME=account.pw_dir, USER=account.pw_name, LOGNAME=account.pw_name)
        with suppress(FileNotFoundError):
            os.unlink(address)
        with socket.socket(socket.AF_UNIX) as listener, open(os.path.join(self.folder, LOG), "a+b") as log:
            listener.bind(address)
            listener.listen()
            setup = {
                "cluster": self.order["cluster"],
                "node": self.order["node"],
                "folder": self.folder,
                "state": self.state,
                "local": bool(self.order["folder"]),
                "digest": self.order["digest"],
                "systemd": self.order["systemd"],
                "listener": listener.fileno(),
            }
            log_start = log.tell()
            agent = subprocess.Popen(
                [sys.executable, "-IS", "-Xutf8", "-c", ENTRY, code, "corral-agent", self.name],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
            listener.close()
            assert agent.stdin
            with suppress(BrokenPipeError), agent.stdin:
                agent.stdin.write(json.dumps(setup).encode())
            if holder := self.hand_over(address, None):
                return holder
            agent.wait()
            log.seek(log_start)
            last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise Failure(f"its agent did not start: {last_words or 'it left no message'}")

    def forget_last_boot(self) -> None:
        """Pids and times since boot mean nothing after a reboot, which a folder on a disk survives."""
        import shutil

        stamp = os.path.join(self.folder, "boot")
        with suppress(FileNotFoundError):
            if os.readlink(stamp) == boot_id():
                return
            for entry in os.scandir(self.folder):
                if entry.is_dir(follow_symlinks=False):
                    shutil.rmtree(entry.path)
                elif not entry.name.endswith((".lock", ".log")):
                    os.unlink(entry.path)
        os.symlink(boot_id(), stamp)

    def install_code(self) -> str:
        """Earlier versions stay: helpers of jobs that they started may still be running from them."""
        target = os.path.join(self.folder, "code", self.order["digest"])
        if os.path.isdir(target):
            return target
        import py_compile
        import zlib

        self.say("code")
        signal.alarm(30)  # on a link that is cut now, this launcher would keep the next one waiting
        files = json.loads(zlib.decompress(sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))))
        signal.alarm(0)
        for name, source in files.items():
            path = os.path.join(target + ".new", name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "w", encoding="utf-8") as file:
                file.write(source)
            if name.endswith(".py"):
                py_compile.compile(path)  # here, so that the compiler's memory is not the agent's for life
        os.rename(target + ".new", target)
        return target


def launch() -> None:
    launcher = Launcher(json.loads(sys.stdin.buffer.readline()))
    try:
        launcher.run()
    except (Failure, OSError) as error:
        launcher.say(f"failed {error}")
        sys.exit(1)


if __name__ == "__main__":
    launch()
