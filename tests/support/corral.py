"""A real server in a temporary home, driven through the real command line."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from backend.api.client import Client
from backend.config.home import Home
from console.cli.lifecycle import status_of
from tests.support.leftovers import left_by
from tests.support.waiting import PATIENCE, wait_until

ROOT = Path(__file__).parents[2]
THIS_CHECKOUT = (sys.executable, "-P", "-m", "console.cli")


class _Command(subprocess.Popen):
    def __exit__(self, failure, *rest):
        if failure:  # or a failed test would wait for ever on a command that follows something
            self.kill()
        super().__exit__(failure, *rest)


class Corral:
    """Leaving its `with` block kills the jobs, stops everything and removes the folders. It fails
    if a local agent has left a cgroup or a job's folder.

    `folder` holds `home` and `work`, where commands run and anyone may write.
    With `user` (a uid) the server and commands run as that user, who must be able to run `program`.
    """

    def __init__(self, config=None, *, environment=None, program=THIS_CHECKOUT, user=None):
        self.folder = Path(tempfile.mkdtemp(prefix="corral-test-"))
        self.folder.chmod(0o755)
        self.work = self.folder / "work"
        self.work.mkdir()
        self.work.chmod(0o1777)
        self.home = Home(self.folder / "home")
        self.home.create()
        if user is not None:
            os.chown(self.home.path, user, user)
        self.program, self.user = tuple(map(str, program)), user
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("CORRAL_")}
        self.environment = inherited | {"CORRAL_HOME": str(self.home.path)} | (environment or {})
        self._cleared = False  # by `down --all`
        self.agents = set()  # the names of the local ones that it has had
        if config is not None:
            self.configure(config)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def configure(self, text):
        self.home.config_file.write_text(text)
        self.home.config_file.chmod(0o644)

    def popen(self, *words, user=None, program=None, environment=None, **options):
        """`corral WORDS...`, not waited for. `options` go to Popen; by default text comes through pipes."""
        user = self.user if user is None else user
        self._cleared &= not {"up", "serve"} & set(words)
        self.agents.update(folder.name for folder in self.home.agents.glob("*-*"))
        variables = self.environment | (environment or {})
        defaults = {
            "cwd": self.work,
            "text": True,
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        if user is not None:
            defaults |= {"user": user, "group": user, "extra_groups": []}
            variables |= {"HOME": str(self.work), "PATH": os.defpath}
        words = [word if isinstance(word, bytes) else str(word) for word in words]
        return _Command([*(program or self.program), *words], env=variables, **defaults | options)

    def cli(self, *words, status=0, input=None, timeout=2 * PATIENCE, **options):
        """Runs `corral WORDS...`; asserts that it did not crash, and its exit status unless that is None."""
        if input is not None:
            options["stdin"] = subprocess.PIPE
        with self.popen(*words, **options) as process:
            try:
                stdout, stderr = process.communicate(input, timeout)
            finally:
                process.kill()
        said = f"corral {words} exited with {process.returncode}\n{stdout}\n{stderr}"
        assert "Traceback (most recent call last)" not in str(stderr), said
        assert status in (None, process.returncode), f"{said}\n{self.log()[-4000:]}"
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def json(self, *words, **options):
        return json.loads(self.cli("--json", *words, **options).stdout)

    def client(self):
        """Much quicker than a command: `with corral.client() as client: client.call(...)`."""
        return Client(self.home)

    def up(self, *options):
        self.cli("up", *options)
        return self

    def down(self, *options):
        self.cli("down", *options)
        self._cleared = "--all" in options

    def run(self, *words, **options):
        """Submits a job, as in `run("--mem", "1G", "--", "sleep", "60")`, and returns its id."""
        return self.cli("run", *words, **options).stdout.strip()

    def start(self, *words, **options):
        """As `run`, and waits until it is Running."""
        id = self.run(*words, **options)
        self.wait(id, "Running")
        return id

    def wait(self, id, state=None):
        """The job's JSON once it is in `state`, or has ended."""
        return self.json("wait", id, "--timeout", PATIENCE, *(["--state", state] if state else []))

    def job(self, id):
        return self.json("job", id)

    def node(self, name):
        (node,) = self.json("nodes", name)
        return node

    def wait_for_node(self, name, state):
        wait_until(lambda: self.node(name)["state"] == state, f"{name} to be {state}", every=0.2)
        return self.node(name)

    def events(self, *options):
        return self.json("events", *options)

    def log(self):
        return "".join(path.read_text(errors="replace") for path in sorted(self.home.logs.glob("*.log")))

    def close(self):
        try:
            running = status_of(self.home)
            if running or not self._cleared:  # a stopped server's configuration may be wrong on purpose
                down = self.cli("down", "--all", status=None)
                assert not (running and down.returncode) or "agents may be left" in down.stderr, down.stderr
            left = [path for agent in self.agents for path in left_by(agent)]
            assert not left, f"left behind: {left}"
        finally:
            shutil.rmtree(self.folder, ignore_errors=True)
