"""The fault that steps the virtual machine's clock. It stays stepped, so later faults meet a wrong clock."""

import time
from contextlib import contextmanager
from dataclasses import dataclass

from backend.api.health import CheckNodes
from backend.model.errors import CorralError
from tests.faults.checks import wait_for_live_graph
from tests.faults.ground import SETTLE_SECONDS
from tests.faults.workload import WALLTIME
from tests.support.waiting import wait_until

STEPS = (3 * 3600, -7 * 3600, 8, -9)
TIMER = 10  # seconds of a walltime and of a suspension, both under way at the step
QUIET = 5  # seconds; longer than the silence that suspects a node


@dataclass
class ClockStep:
    seconds: int

    @property
    def __name__(self):
        return f"step_clock({self.seconds:+})"

    @contextmanager
    def __call__(self, ground, node):
        site = ground.site
        wait_until(lambda: self._start_timers(site, node), timeout=SETTLE_SECONDS, every=1)
        losses = site.types(node=node.name).count("NODE_UNREACHABLE")
        node.step_clock(self.seconds)
        wait_for_live_graph(ground, node, QUIET)
        assert site.types(node=node.name).count("NODE_UNREACHABLE") == losses
        _check_skew_is_seen(site, node)
        yield

    def _start_timers(self, site, node):
        """False if the emulated node was too slow for a launch or a freeze, which suspects it."""
        try:
            self._resting = site.start(on=node.name)
            self._lasting = site.start(on=node.name, time=WALLTIME)
            self._asked = time.time()
            self._timed = site.start(on=node.name, time=TIMER)
            if site.attempt("suspend", self._resting, duration=TIMER).ok:
                return True
        except (CorralError, TimeoutError) as error:
            print(f"trying again: {error}")
        site.act_on_nodes(node.name, "state", "Alive")
        return False

    def check_timers(self, ground, node):
        """None ran out early. Other faults may make them late, but not by a large step."""
        site = ground.site
        timed = site.wait(self._timed)
        assert timed.state == "Error" and "WALLTIME" in site.types(timed.id), timed
        assert timed.ended >= self._asked + TIMER and timed.run_seconds < TIMER + SETTLE_SECONDS, timed
        site.wait(self._resting, "Running")
        ((_, resumed),) = site.detail(self._resting).pauses
        assert self._asked + TIMER <= resumed < self._asked + TIMER + SETTLE_SECONDS
        assert node.frozen_jobs()[self._resting] is False
        for verb in ("suspend", "resume"):  # which makes the agent reckon anew how long the job has run
            site.act(verb, self._lasting)
        wait_for_live_graph(ground, node, 1)
        for id in (self._resting, self._lasting):
            assert (job := site.job(id)).state == "Running", job
            site.act("kill", id)


def _check_skew_is_seen(site, node):
    """Which also shows that the node's clock has moved, and the server's has not."""
    skew = int(node.run("date +%s").stdout) - time.time()
    if abs(skew) > 3600:
        told = "ahead of the server" if skew > 0 else "behind the server"
        wait_until(
            lambda: any(told in r.message for r in site.one(CheckNodes(nodes=node.name)).results), every=1
        )
