"""The real product, attached to a scheduler's lab."""

from contextlib import contextmanager

from tests.support.corral import THIS_CHECKOUT, Corral
from tests.support.terminal import Terminal
from tests.support.waiting import wait_until

HOSTILE_NAME = "a|b\n\x1b[2Jx[/bold]y"
# Keeps one core busy, and holds 100 MiB beside the interpreter's few.
WORKLOAD = "exec python3 -c 'held = b\"x\" * (100 << 20)\nwhile True: pass'"


class Attached(Corral):
    """Its commands, and so its server, run on the lab's head."""

    def __init__(self, lab, config=None):
        super().__init__(config, program=lab.command(*THIS_CHECKOUT))
        self.lab = lab

    def attach(self):
        self.up("--attach", self.lab.kind)
        return self

    def await_agents(self):
        wait_until(lambda: all(node["containment"] for node in self.json("nodes")), every=0.3)

    def as_user(self, user, installed, *words, **options):
        program = self.lab.command("runuser", "-u", user, "--", installed)
        return self.cli(*words, program=program, **options)

    def await_job(self, id, condition):
        return wait_until(lambda: condition(job := self.job(id)) and job, f"job {id}", every=0.3)

    def console(self, size=(170, 40)):
        return Terminal(self.lab.command(*THIS_CHECKOUT), size=size, env=self.environment, cwd=self.work)


@contextmanager
def attached(lab, config=None):
    with lab, Attached(lab, config) as corral:
        corral.attach().await_agents()
        yield corral


def cpu_ticks(lab, pattern):
    """Of the lab's oldest process whose command line matches, as the kernel counts them."""
    stat = lab.shell(f"cat /proc/$(pgrep -of '^{pattern}')/stat")
    return sum(map(int, stat.rpartition(")")[2].split()[11:13]))


def health_config(lab, extra=""):
    """A check that fails on NODE while /run/broken-NODE exists, and a step that removes that file."""
    flag = "/run/broken-$CORRAL_NODE"
    return f"""
        [cluster]
        kind = "{lab.kind}"
        [health]
        interval = "2s"
        [[health.checks]]
        name = "fan"
        command = "test ! -e {flag}"
        [[healing.steps]]
        name = "replace the fan"
        command = "rm -f {flag}"
        {extra}
    """
