"""Turns a keeper's child into a task: into its cgroups, down to its user, and only then anything of theirs.

On the `outcome` socket it sends `output` with the opened output file, and `EVENT MESSAGE` if it fails.
The socket closes when the command is executed. Like `keeper`, this imports as little as it can.
"""

from __future__ import annotations

import _socket
import errno
import fcntl
import marshal
import os
import sys
import termios

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import NoReturn, TypedDict

    class Order(TypedDict):
        cgroups: list[str]
        affinity: list[int] | None
        uid: int
        gid: int
        groups: list[int]
        submitter: tuple[int, list[int]]  # uid and groups, which a temporary user's are not
        command: list[bytes]
        environment: dict[bytes, bytes]
        directory: str
        umask: int
        output: str | None
        terminal: bool

else:
    import _signal as signal

_FD_SIZE = 4
_MOST_FDS = 16

BEGUN_MODE = 0o600  # of a keeper's socket, from just before its task is forked; a new one is executable


def send(link: _socket.socket, message: bytes, fds: list[int]) -> bool:
    """False if the other end has gone."""
    packed = b"".join(fd.to_bytes(_FD_SIZE, sys.byteorder) for fd in fds)
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)] if fds else []
    try:
        link.sendmsg([message], rights, _socket.MSG_NOSIGNAL)
    except OSError:
        return False
    return True


def receive(link: _socket.socket) -> tuple[bytes, list[int]]:
    """An empty message means that the other end has gone."""
    room = _socket.CMSG_SPACE(_MOST_FDS * _FD_SIZE)
    try:
        message, rights, _, _ = link.recvmsg(8192, room, _socket.MSG_CMSG_CLOEXEC)
    except ConnectionError:
        return b"", []
    return message, [fd for _, _, packed in rights for fd in memoryview(packed).cast("i")]


def become(order_fd: int, outcome_fd: int, stdio: list[int]) -> NoReturn:
    outcome = _socket.socket(fileno=outcome_fd)
    event, doing, status = "CPUSET_ERROR", "cannot read the task's order", 126
    try:
        order: Order = marshal.loads(os.pread(order_fd, os.fstat(order_fd).st_size, 0))
        _shed_inheritance(stdio, outcome_fd)
        doing = "cannot join the job"
        _join(order)
        doing = f"cannot become uid {order['uid']}"
        _take_submitters_rights(order)
        event, doing = "USER_ERROR", f"cannot enter the directory {order['directory']}"
        os.umask(order["umask"])
        os.chdir(order["directory"])
        if order["output"] is not None:
            doing = f"cannot write the output file {order['output']}"
            _open_output(order["output"], outcome)
        doing = f"cannot become uid {order['uid']}"
        _drop_privileges(order)
        doing = f"cannot run {os.fsdecode(order['command'][0])}"
        _execute(order["command"], order["environment"])
    except BaseException as error:
        cause = getattr(error, "strerror", None) or error
        send(outcome, f"{event} {doing[:1000]}: {cause}".encode(errors="replace"), [])
        if isinstance(error, FileNotFoundError):
            status = 127
    os._exit(status)


def _shed_inheritance(stdio: list[int], outcome: int) -> None:
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    for target, fd in enumerate(stdio):
        os.dup2(fd, target)
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2 and fd != outcome:
            os.closerange(fd, fd + 1)
    os.setsid()


def _join(order: Order) -> None:
    # The kernel would keep to an inherited affinity inside the cpuset, even once that has grown.
    os.sched_setaffinity(0, order["affinity"] or range(os.sysconf("SC_NPROCESSORS_CONF")))
    with open("/proc/self/oom_score_adj", "rb+", buffering=0) as score:
        if score.read().startswith(b"-"):  # what shields sshd from the OOM killer must not shield a job
            score.seek(0)
            score.write(b"0")
    for path in order["cgroups"]:
        fd = os.open(path, os.O_WRONLY)
        os.write(fd, b"0")
        os.close(fd)
    if order["terminal"]:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def _take_submitters_rights(order: Order) -> None:
    """For the directory and the output file, which are the submitter's even if a temporary user runs."""
    if os.geteuid() != 0:
        return
    for fd in (0,) if order["terminal"] else () if order["output"] is not None else (1, 2):
        os.fchown(fd, order["uid"], -1)  # so that /dev/stdout and /dev/tty can be opened
    uid, groups = order["submitter"]
    os.setgroups(groups)
    os.setresgid(order["gid"], order["gid"], order["gid"])
    os.setresuid(uid, uid, uid if uid == order["uid"] else 0)


def _drop_privileges(order: Order) -> None:
    if order["submitter"][0] != order["uid"]:
        os.seteuid(0)
        os.setgroups(order["groups"])
        os.setresuid(order["uid"], order["uid"], order["uid"])


def _open_output(path: str, outcome: _socket.socket) -> None:
    # Appending, so that corral's own notes overwrite nothing; not blocking, in case it is an unread FIFO.
    fd = os.open(
        path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY, 0o666
    )
    os.set_blocking(fd, True)
    os.dup2(fd, 1)
    os.dup2(fd, 2)
    send(outcome, b"output", [fd])


def _execute(command: list[bytes], environment: dict[bytes, bytes]) -> NoReturn:
    """As execvpe(3), with the job's PATH. Python's own imports a module, which the user may not read."""
    name = command[0]
    folders = [b""] if b"/" in name else environment.get(b"PATH", b"/usr/local/bin:/usr/bin:/bin").split(b":")
    failure: OSError = FileNotFoundError(errno.ENOENT, "no such command")
    for folder in folders:
        path = os.path.join(folder, name)
        try:
            os.execve(path, command, environment)
        except OSError as error:
            if error.errno == errno.ENOEXEC:
                os.execve(b"/bin/sh", [b"/bin/sh", path, *command[1:]], environment)
            if error.errno == errno.ENOENT and os.path.isfile(path):
                failure = FileNotFoundError(errno.ENOENT, "its interpreter does not exist")
            elif error.errno not in (errno.ENOENT, errno.ENOTDIR) and (b"/" in name or os.path.lexists(path)):
                failure = error
    raise failure
