"""A command on 32 sshd nodes, with identical output grouped: `corral node exec` beside clush and pdsh."""

import os
import statistics
import subprocess
import time

from tests.bench.figures import Figure
from tests.support.corral import Corral
from tests.support.sshd import SshNodes

NODES = 32
RUNS = 5


def _median_milliseconds(run):
    times = []
    for _ in range(RUNS + 1):
        began = time.perf_counter()
        output = run()
        times.append(1000 * (time.perf_counter() - began))
        assert f"n[1-{NODES}]" in output and output.count("Linux") == 1, output
    return statistics.median(times[1:])


def measure():
    with SshNodes(NODES) as nodes, Corral(nodes.config()) as corral:
        corral.up()
        everywhere, options = f"n[1-{NODES}]", f"-F {nodes.ssh_config}"
        environment = os.environ | {"PDSH_SSH_ARGS_APPEND": options}
        peers = {
            "clush": f"clush -b -q -n -w '{everywhere}' -o '{options}' uname",
            "pdsh": f"pdsh -R ssh -w '{everywhere}' uname | dshbak -c",
        }
        ours = _median_milliseconds(lambda: corral.cli("node", "exec", everywhere, "--", "uname").stdout)
        return [
            Figure(
                f"`node exec` on {NODES} sshd nodes, whole command",
                "ms",
                ours,
                name,
                _median_milliseconds(
                    lambda command=command: subprocess.check_output(
                        command, shell=True, text=True, env=environment
                    )
                ),
                times_better=5,
            )
            for name, command in peers.items()
        ]
