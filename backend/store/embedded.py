"""The PostgreSQL server that corral runs in its home when no DSN is configured.

    database/       closed to everyone else; each process that uses the server holds a shared lock on it
      server/       every PostgreSQL process holds this open and locked, so the lock tells if any lives
        data/       owned by PostgreSQL's account; holds the socket

Both sides name `server/` through their descriptor in /proc. So the socket's path is short whatever the home's
is, and PostgreSQL's account needs no way through the folders above.
"""

import fcntl
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from backend.config.home import Home
from backend.model.errors import CorralError
from backend.store.binaries import Account, choose_account, creator_for, find_binaries

LOG_LIMIT = 4 << 20
_ROLE = "corral"
_PORT = 5432  # only a part of the socket's name
_START_SECONDS = 300  # crash recovery on a slow disk
_STOP_SECONDS = 20
_SETTINGS = {
    "listen_addresses": "",
    "port": _PORT,
    "unix_socket_permissions": "0700",
    "shared_buffers": "64MB",
    "work_mem": "16MB",
    "dynamic_shared_memory_type": "mmap",  # leaves nothing in /dev/shm after a crash
    "wal_level": "minimal",
    "max_wal_senders": 0,
    "min_wal_size": "32MB",
    "max_wal_size": "256MB",
    "max_parallel_workers_per_gather": 0,
    "jit": "off",
    "log_checkpoints": "off",
    # Statements and failing rows can hold a job's environment.
    "log_min_error_statement": "panic",
    "log_error_verbosity": "terse",
}


class Embedded:
    """Every method blocks."""

    def __init__(self, home: Home, user: str | None = None) -> None:
        self._user = user
        self._folder = home.database
        self._server = self._folder / "server"
        self._data = self._server / "data"
        self._copy = home.path / "postgres"
        self._log = home.logs / "postgres.log"
        self._child: subprocess.Popen[bytes] | None = None
        self._use: int | None = None

    @property
    def dsn(self) -> str:
        """Good from `start` to `stop`, in any process of this user."""
        host = f"/proc/{os.readlink('/proc/self')}/fd/{self._use}/server/data"
        return f"host={host} port={_PORT} user={_ROLE} dbname=postgres"

    @property
    def pid(self) -> int | None:
        """The postmaster's. The file alone proves nothing: it outlives a crash, and pids are used again."""
        lines = self._pid_file()
        if not lines or not lines[0].isdigit():
            return None
        try:
            return int(lines[0]) if self._data.samefile(f"/proc/{lines[0]}/cwd") else None
        except PermissionError:  # root in a container may not look into another user's process
            return int(lines[0]) if self._alive() else None
        except OSError:
            return None

    def use(self) -> None:
        """Counts this process among the server's users, until `stop`."""
        self._use = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        fcntl.flock(self._use, fcntl.LOCK_SH)

    def start(self) -> None:
        """Returns once the server takes connections. One that already runs is adopted."""
        try:
            if self._use is None:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._server.mkdir(exist_ok=True)
                self._server.chmod(0o755)
                self.use()
            self._start_or_adopt()
        except OSError as error:
            raise CorralError(f"cannot start PostgreSQL in {self._folder}: {error}") from error

    def stop(self) -> None:
        """Stops the server, unless another process (a backup, say) still uses it and will do so."""
        if self._use is None:
            return
        try:
            if _lock(self._use):
                self._shut_down()
                if self._copy.is_symlink():
                    self._remove_copy()
        finally:
            os.close(self._use)
            self._use = None

    def trim_log(self) -> None:
        with suppress(OSError):  # a full disk: the log is emptied all the same
            if self._log.stat().st_size > LOG_LIMIT:
                with self._log.open("r+b") as log:
                    log.seek(-LOG_LIMIT, os.SEEK_END)
                    latest = log.read()
                    log.truncate(0)
                with open(f"{self._log}.1", "wb", opener=_private) as older:
                    older.write(latest)

    def _start_or_adopt(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        launched = False
        while not (self.pid and self._pid_file()[7:8] == ["ready"]):
            if launched and self._child and self._child.poll() is not None:
                raise CorralError(f"PostgreSQL did not start: {self._last_complaint()}\nsee {self._log}")
            if time.monotonic() > deadline:
                raise CorralError(f"PostgreSQL is not ready after {_START_SECONDS} s; see {self._log}")
            launched = launched or self._launch_if_dead()
            time.sleep(0.005)

    def _launch_if_dead(self) -> bool:
        server = os.open(self._server, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if self.pid or not _lock(server):
                return False
            self._launch(server)
            return True
        finally:
            os.close(server)

    def _launch(self, server: int) -> None:
        if self._child:
            self._child.wait()
        account = choose_account(self._user)
        programs = self._programs_for(account)
        inside = f"/proc/self/fd/{server}"
        if not self._data.exists():
            self._create(programs, creator_for(account), server)
        if self._data.stat().st_uid != account.uid:
            _hand_over(self._data, account)
        for stale in ("postmaster.pid", f".s.PGSQL.{_PORT}.lock"):
            (self._data / stale).unlink(missing_ok=True)
        self._admit_only_this_user()
        settings = _SETTINGS | {
            "unix_socket_directories": f"{inside}/data",
            "hba_file": f"{inside}/hba.conf",
            "ident_file": f"{inside}/ident.conf",
        }
        self._log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(self._log, "ab", opener=_private) as log:
            self._child = subprocess.Popen(
                [programs / "postgres", "-D", f"{inside}/data", *(f"--{k}={v}" for k, v in settings.items())],
                stdout=log,
                stderr=log,
                pass_fds=[server],
                start_new_session=True,
                **account.popen_options(),
            )

    def _programs_for(self, account: Account) -> Path:
        version = int((self._data / "PG_VERSION").read_text()) if self._data.exists() else None
        binaries = find_binaries(version)
        if account.can_run(binaries.bin / "postgres"):
            return binaries.bin
        self._remove_copy()
        programs = binaries.copy_to(self._copy)
        if not account.can_run(programs / "postgres"):
            # The home is out of reach too, and PostgreSQL finds its files by its program's real path.
            self._remove_copy()
            self._copy.symlink_to(tempfile.mkdtemp(prefix="corral-postgres-", dir="/var/tmp"))
            programs = binaries.copy_to(self._copy.readlink())
        return programs

    def _remove_copy(self) -> None:
        # One link only: once /var/tmp has been cleaned, anyone can put a link of their own at its target.
        shutil.rmtree(os.readlink(self._copy) if self._copy.is_symlink() else self._copy, ignore_errors=True)
        self._copy.unlink(missing_ok=True)

    def _create(self, programs: Path, account: Account, server: int) -> None:
        """Under another name first, so that an interrupted start leaves no half-made database."""
        draft = self._server / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(mode=0o700)
        _hand_over(draft, account)
        options = [f"--username={_ROLE}", "--auth=reject", "--encoding=UTF8", "--locale=C"]
        made = subprocess.run(
            [programs / "initdb", *options, f"/proc/self/fd/{server}/draft"],
            capture_output=True,
            text=True,
            errors="replace",
            pass_fds=[server],
            **account.popen_options(),
        )
        if made.returncode != 0:
            cause = made.stderr.strip().partition("\n")[0]
            raise CorralError(f"cannot create the database in {self._folder}: {cause}")
        draft.rename(self._data)
        os.fsync(server)

    def _admit_only_this_user(self) -> None:
        rules = {
            "hba.conf": f"local all {_ROLE} peer map=owner\n",
            "ident.conf": f'owner "{pwd.getpwuid(os.geteuid()).pw_name}" {_ROLE}\n',
        }
        for name, text in rules.items():
            file = self._server / name
            if not file.exists() or file.read_text() != text:
                file.write_text(text)
            file.chmod(0o644)

    def _shut_down(self) -> None:
        for request in (signal.SIGINT, signal.SIGQUIT):  # PostgreSQL's "fast", then "immediate"
            if pid := self.pid:
                with suppress(ProcessLookupError):
                    os.kill(pid, request)
            deadline = time.monotonic() + _STOP_SECONDS
            while self._alive() and time.monotonic() < deadline:
                time.sleep(0.005)
        if self._alive():
            raise CorralError(f"PostgreSQL (pid {self.pid}) does not stop; see {self._log}")
        if self._child:
            self._child.wait()

    def _alive(self) -> bool:
        try:
            server = os.open(self._server, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            return False
        try:
            return not _lock(server)
        finally:
            os.close(server)

    def _pid_file(self) -> list[str]:
        try:
            return [line.strip() for line in (self._data / "postmaster.pid").read_text().splitlines()]
        except FileNotFoundError:
            return []

    def _last_complaint(self) -> str:
        lines = self._log.read_text(errors="replace").splitlines()[-20:]
        fatal = [line.partition(":  ")[2] for line in lines if "FATAL:" in line or "PANIC:" in line]
        return (fatal or lines or ["it gave no reason (is the disk full?)"])[-1]


def stop_abandoned(home: Home) -> None:
    """Stops a PostgreSQL that a killed corral left running. One that is in use is left alone."""
    embedded = Embedded(home)
    with suppress(FileNotFoundError, PermissionError):
        embedded.use()
    embedded.stop()


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _hand_over(folder: Path, account: Account) -> None:
    """The folder itself comes last, so its owner tells whether this was finished."""
    for _, folders, files, parent in os.fwalk(folder):
        for name in (*folders, *files):
            os.chown(name, *account, dir_fd=parent, follow_symlinks=False)
    os.chown(folder, *account)
