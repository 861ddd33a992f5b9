"""Drives and times a program in a real terminal: a private tmux server, reached in control mode.

with Terminal(["corral"], size=(120, 40), env={"CORRAL_HOME": home}) as terminal:
    first_frame = terminal.wait_for("Running") - terminal.started
    seconds = terminal.time_key("Down")
"""

import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest

needs_tmux = pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")

CONFIGURATION = """
set -g status off
set -g remain-on-exit on
set -g escape-time 0
set -g default-terminal tmux-256color
"""


class Terminal:
    """Times are those of `time.perf_counter`. Keys have tmux's names: `Down`, `Enter`, `Escape`, `C-p`."""

    def __init__(self, command, size=(120, 40), env=None, cwd=None):
        self._folder = Path(tempfile.mkdtemp(prefix="terminal-"))
        (self._folder / "tmux.conf").write_text(CONFIGURATION)
        environment = {**os.environ, "LANG": "C.UTF-8", "SHELL": "/bin/sh", "COLORTERM": "truecolor"}
        for name in ("TMUX", "NO_COLOR", "LC_ALL"):
            environment.pop(name, None)
        environment.update({name: str(value) for name, value in (env or {}).items()})
        for name in ("COLUMNS", "LINES"):  # which would override the terminal's size
            environment.pop(name, None)
        tmux = ["tmux", "-u", "-S", self._folder / "socket", "-f", self._folder / "tmux.conf", "-C"]
        self._client = subprocess.Popen(
            [*tmux, "new-session", "-x", str(size[0]), "-y", str(size[1]), "sleep 1000"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=environment,
            cwd=cwd,
        )
        self._unread = b""
        self._written = False
        self._reply()
        self.resize(*size)
        script = self._folder / "start"
        script.write_text(f"exec {shlex.join(map(str, command))}\n")
        self.started = time.perf_counter()
        self._tmux(f"respawn-pane -k /bin/sh {script}")
        self.pid = int(self._tmux("display -p '#{pane_pid}'"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._client.communicate(b"kill-server\n", timeout=30)
        shutil.rmtree(self._folder)

    def press(self, *keys):
        self._tmux("send-keys " + " ".join(f"'{key}'" for key in keys))

    def type(self, text):
        self._tmux("send-keys -H " + text.encode().hex(" "))

    def resize(self, columns, rows):
        self._tmux(f"refresh-client -C {columns},{rows}")

    def screen(self, styled=False):
        """What the terminal shows; with `styled`, its colours and attributes too, as escape codes."""
        self._written = False
        return self._tmux("capture-pane -p" + " -e" * styled)

    def wait_for(self, wanted, timeout=60, styled=False):
        """Returns the time at which the screen held a text, matched a pattern or satisfied a function."""
        holds = wanted if callable(wanted) else getattr(wanted, "search", lambda screen: wanted in screen)
        deadline = time.perf_counter() + timeout
        while True:
            screen = self.screen(styled)
            seen = time.perf_counter()
            if holds(screen):
                return seen
            assert seen < deadline, f"the terminal never showed {wanted!r}:\n{self.screen()}"
            while not self._written and self._line(min(0.2, timeout)) is not None:
                pass

    def wait_until_gone(self, text, timeout=60):
        return self.wait_for(lambda screen: text not in screen, timeout)

    def time_key(self, key, until=None, timeout=60):
        """Seconds from a key until the screen, with its styles, satisfies `until`, or else changes at all."""
        before = self.screen(styled=True)
        pressed = time.perf_counter()
        self.press(key)
        return self.wait_for(until or before.__ne__, timeout, styled=True) - pressed

    def exit_status(self):
        """None while the program runs; 128+N after signal N."""
        with suppress(OSError):  # tmux 3.3 now and then misses the SIGCHLD
            state, tmux_server = self._stat()[:2]
            if state == "Z":
                os.kill(int(tmux_server), signal.SIGCHLD)
        status, number = self._tmux("display -p '#{pane_dead_status},#{pane_dead_signal}'").split(",")
        return int(status) if status else 128 + int(number) if number.isdigit() else None

    def wait_for_exit(self, timeout=60):
        self.wait_for(lambda _: self.exit_status() is not None, timeout)
        return self.exit_status()

    def cpu_seconds(self):
        """Of the program and of the children that it has waited for."""
        return sum(map(int, self._stat()[11:15])) / os.sysconf("SC_CLK_TCK")

    def rss(self):
        return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1]) * 1024

    def idle(self, seconds):
        """Lets time pass. tmux stops reading from the program if its control client falls behind."""
        deadline = time.perf_counter() + seconds
        while (left := deadline - time.perf_counter()) > 0:
            self._line(left)

    def _stat(self):
        return Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()

    def _tmux(self, command):
        self._client.stdin.write(command.encode() + b"\n")
        return self._reply()

    def _reply(self):
        lines, guard = [], None
        while True:
            line = self._line(60)
            assert line is not None, "tmux does not answer"
            if guard is None:
                guard = line.removeprefix(b"%begin ") if line.startswith(b"%begin ") else None
            elif line in (b"%end " + guard, b"%error " + guard):
                text = b"\n".join(lines).decode(errors="replace")
                assert line.startswith(b"%end"), f"tmux: {text}"
                return text
            else:
                lines.append(line)

    def _line(self, timeout):
        while b"\n" not in self._unread:
            if not select.select([self._client.stdout], [], [], timeout)[0]:
                return None
            data = self._client.stdout.read(1 << 16)
            assert data, "tmux has exited"
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        self._written |= line.startswith(b"%output ")
        return line
