"""Runs in the virtual machine only: steps the server's own clock, which no storm does."""

import time

from backend.api.history import ShowGraphs
from tests.support.driver import is_frozen, local_cluster
from tests.support.vm_guest import step_clock
from tests.support.waiting import wait_until

with local_cluster("[cluster]\njobs_per_cpu = 4\n", nodes=1) as site:
    timed, frozen = site.start(time=1800), site.start()
    ending = site.start("until test -e go; do sleep 1; done; exit 6")
    site.act("suspend", frozen)
    for step in (7200, -14400):
        step_clock(step)
        stepped = time.time()

        def is_sampled_again(stepped=stepped):
            graphs = site.one(ShowGraphs(job=timed, span=60, points=60))
            values = graphs.lines[0].values
            assert all(0 <= value < 4 for value in values if value is not None), values
            return any(
                v is not None and graphs.start + n * graphs.step > stepped for n, v in enumerate(values)
            )

        wait_until(is_sampled_again, timeout=200, every=1)
        assert [site.job(id).state for id in (timed, frozen, ending)] == ["Running", "Suspended", "Running"]
        assert all(map(is_frozen, site.pids(frozen)))
    (site.work / "go").touch()
    assert site.wait(ending).exit_status == 6
    site.act("resume", frozen)
    assert site.wait(site.submit("exit 3")).exit_status == 3
    assert "NODE_UNREACHABLE" not in site.types() and "Traceback" not in site.corral.log()
print("the clock's steps harmed nothing")
