"""Jobs and actions that go on through faults, and the account of what the server promised."""

import random
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from backend.api.jobs import Submit
from backend.api.server import ListEvents
from backend.model.errors import CorralError
from backend.model.jobs import Ask
from tests.support.driver import launch
from tests.support.waiting import wait_until

LONG_JOBS = 6
BRIEF_AT_ONCE = 16
WALLTIME = 2 * 3600  # longer than a storm, and shorter than the large steps of a clock
STARTS = "/var/lib/starts"  # each node has its own


@dataclass
class Piece:
    """One submission. `id` is None until the server acknowledges it."""

    token: str
    exit_status: int | None  # None: it runs until it is killed
    id: str | None = None
    promised: str | None = "Running"  # None: an action's answer was lost, so either state is right
    may_be_killed: bool = False
    acknowledged: Counter = field(default_factory=Counter)


class Workload:
    def __init__(self, ground, seed):
        self.site = ground.site
        self._has_vm = "vm" in ground.nodes.names
        self.pieces = []
        self.long = []
        self.followed = {}
        self.actions = 0
        self._random = random.Random(seed)
        self._turn = threading.Lock()
        self._stopping = threading.Event()
        self._failures = []

    @contextmanager
    def running(self):
        threads = [threading.Thread(target=self._repeat, args=(work,)) for work in (self._act, self._follow)]
        for thread in threads:
            thread.start()
        try:
            yield self
        finally:
            self._stopping.set()
            for thread in threads:
                thread.join()
        assert not self._failures, self._failures

    @contextmanager
    def paused(self):
        with self._turn:
            yield

    def run_brief_jobs(self, count):
        """A few at a time, so that no long queue swells the server."""
        for _ in range(0, count, BRIEF_AT_ONCE):
            for _ in range(BRIEF_AT_ONCE):
                self._submit(0, longest=0)
            wait_until(lambda: len(self.site.jobs()) < BRIEF_AT_ONCE, every=0.1)

    def _repeat(self, work):
        while not self._stopping.wait(0.08):
            try:
                work()
            except (CorralError, TimeoutError) as error:
                if "the server failed" in str(error):
                    self._failures.append(error)
            except Exception as error:
                self._failures.append(error)

    def _follow(self):
        """What a console was shown must be in the log for good."""
        with self.site.corral.client() as client, suppress(TimeoutError):
            client.socket.settimeout(1)
            for page in client.stream(ListEvents(limit=10, follow=True)):
                for event in page:
                    assert self.followed.setdefault(event.id, event.message) == event.message
                if self._stopping.is_set():
                    return

    def _act(self):
        with self._turn:
            if len(self.long) < LONG_JOBS:
                self._submit(None)
            elif self._random.random() < 0.5:
                self._submit(self._random.randrange(90))
            else:
                verb = self._random.choice(["suspend", "resume"] * 8 + ["kill"])
                self._control(self._random.choice(self.long), verb)

    def _submit(self, exit_status, longest=2):
        piece = Piece(f"piece{len(self.pieces)}x", exit_status)
        self.pieces.append(piece)
        work = "sleep 100000" if exit_status is None else f"sleep {self._random.random() * longest:.2f}"
        script = f"echo {piece.token} >> {STARTS}; {work}; exit {exit_status or 0}"
        nodes, on = self._random.choice([1, 1, 2]), self._random.choice(["n[1-3]", "n[2-3]"])
        if self._has_vm and self._random.random() < (0.4 if exit_status is None else 0.1):  # it is slow
            on = "vm" if nodes == 1 else "n1,vm"
        ask = Ask(nodes=nodes, on=on, time=WALLTIME)
        request = Submit(launch=launch(script, self.site.work), name=piece.token, ask=ask, output="/dev/null")
        piece.id = self.site.one(request).id
        if exit_status is None:
            self.long.append(piece)

    def _control(self, piece, verb):
        job = self.site.job(piece.id)
        if job.resubmitted_as or job.state == "Error":  # it failed before its command started
            piece.id = job.resubmitted_as or piece.id
            if not job.resubmitted_as:
                self.long.remove(piece)
        if job.state not in ("Running", "Suspended"):
            return
        piece.promised = None
        if verb == "kill":
            piece.may_be_killed = True
            self.long.remove(piece)
        if self.site.attempt(verb, piece.id).ok:
            self.actions += 1
            piece.promised = {"suspend": "Suspended", "resume": "Running", "kill": "Error"}[verb]
            piece.acknowledged[verb] += piece.promised != job.state
