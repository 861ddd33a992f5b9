"""The cluster that storms and soaks run on."""

import ctypes
import subprocess
import time
from contextlib import contextmanager, suppress

from backend.api.nodes import ListNodes
from backend.api.server import ShowStatus
from backend.model.errors import CorralError
from tests.support.corral import Corral
from tests.support.driver import Driver
from tests.support.sshd import SshNodes
from tests.support.waiting import wait_until

CONFIG = '[jobs]\ntmp_root = "/run"\n[health]\ninterval = "10s"\n'
SETTLE_SECONDS = 120
CLONE_NEWNS = 0x20000


class Ground:
    """The `witness` is a job on every node, which nothing may disturb, and whose samples must be whole."""

    def __init__(self, site, nodes):
        self.site, self.nodes = site, nodes
        self.began = time.time()
        self.settle()
        self.witness = site.start("exec sleep 100001", nodes=len(nodes.names))
        self.witnessed_since = time.time()

    def settle(self):
        """Waits until the cluster is whole and no job is changing state. Lifts suspicions, as admins do."""
        site = self.site

        def is_whole():
            with suppress(CorralError):
                out = [node.name for node in site.one(ListNodes()) if node.state != "Alive"]
                if out:
                    site.act_on_nodes(",".join(out), "state", "Alive")
                status = site.one(ShowStatus())
                changing = [job for job in site.jobs() if job.state not in ("Running", "Suspended")]
                return (
                    status.database == "up" and status.nodes_connected == status.nodes and not out + changing
                )
            return False

        wait_until(is_whole, "the cluster to settle", SETTLE_SECONDS, every=0.2)


@contextmanager
def proving_ground(vm=False):
    """Three sshd nodes, and perhaps a virtual machine. Moves this process into a private mount namespace."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0, "needs root"
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    with SshNodes(3, vm=vm) as nodes, Corral() as corral:
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=600m,mode=755", "home", corral.home.path], check=True
        )
        corral.configure(nodes.config("jobs_per_cpu = 32") + CONFIG)
        try:
            yield Ground(Driver(corral.up()), nodes)
        except BaseException:
            print(corral.log()[-6000:])
            raise
        finally:
            try:
                corral.cli("down", "--all", status=None)  # a failure may have left a node cut
            finally:
                subprocess.run(["umount", "-l", corral.home.path], check=True)
