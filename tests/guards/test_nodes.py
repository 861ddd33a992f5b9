"""A node can report on its own jobs only. Its samples are tested with the history."""

import os
import signal

from backend.agent.procfs import is_running
from backend.agent.spool import Spool
from tests.support.driver import local_cluster
from tests.support.waiting import wait_until


def test_what_a_node_reports_of_anothers_job_changes_nothing():
    with local_cluster("[cluster]\njobs_per_cpu = 2\n") as site:
        theirs, own = site.start(on="local1"), site.start(on="local2")
        agent = site.corral.json("status")["agent_pids"]["local2"]
        site.corral.down()
        os.kill(agent, signal.SIGKILL)
        wait_until(lambda: not is_running(agent))
        (folder,) = site.corral.home.agents.glob("**/*-local2/agent.log")
        spool = Spool(str(folder.with_name("spool")), "job")
        for what in ("notice", "overdue", "paused", "killed", "exited"):
            spool.add({"job": theirs, "what": what, "exit_status": 0, "message": "made up"})
        spool.add({"job": own, "what": "notice", "message": "the last report"})
        site.corral.up()
        wait_until(lambda: "the last report" in [event.message for event in site.events(own)])
        assert site.job(theirs).state == "Running" and "made up" not in str(site.events())
