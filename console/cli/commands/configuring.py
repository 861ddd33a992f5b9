"""Writing and checking the configuration."""

import json
import os

from backend.clusters.detect import detect
from backend.config.choices import NO_CHOICES, Choices
from backend.config.home import Home
from backend.config.load import find, load
from backend.config.resolved import as_data, resolved
from backend.model.errors import CorralError, UsageError
from backend.model.nodesets import expand, fold
from console.cli.command import JSON, Argument, Options, command, flag
from console.cli.machine import show_json
from console.cli.terminal import note, say
from console.cli.values import SCHEDULERS, one_of

_ON_THIS_MACHINE = """\
# With no nodes named, jobs run on this machine, as the node "local".
# Other nodes need only sshd and Python 3.9, and a login as root or with `sudo -n`.
# nodes = ["n[01-16]"]"""

_TEMPLATE = """\
# corral's configuration. `corral config check` validates it and prints every key.

[cluster]
{cluster}
# admin_group = "wheel"          # its members may do everything

# [database]
# dsn = "postgresql:///corral"   # left out: a PostgreSQL of corral's own, in its home

# [[health.checks]]              # runs on each node, beside the built-in checks
# name = "scratch"
# command = "test -w /scratch"

# [[healing.steps]]              # `corral node heal` tries these in order until the checks pass
# name = "remount"
# on = "node"
# command = "mount -a"
"""


def _cluster_lines(scheduler: str | None, nodes: str | None) -> tuple[str, str, str]:
    """The lines, what they are for, and what to do next."""
    if scheduler:
        lines = f'kind = "{scheduler}"                 # its nodes, jobs and queues are discovered'
        return lines, f"attaching to {scheduler}", "corral up"
    if nodes:
        nodes = fold(expand(nodes))
        lines = f'nodes = [{json.dumps(nodes)}]\ntransport = "ssh"'
        return lines, f"running jobs on {nodes}", "corral up && corral doctor"
    return _ON_THIS_MACHINE, "running jobs on this machine (no Slurm or OAR was found)", "corral up"


@command(
    Argument("--nodes", metavar="NODESET", help="run jobs on these nodes, over SSH"),
    Argument("--attach", metavar="slurm|oar", read=one_of(SCHEDULERS), help="attach, whatever is detected"),
    flag("--force", help="replace an existing file, keeping it as FILE.old"),
    examples=(
        "corral init",
        "corral init --nodes 'n[01-16]'",
        "corral init --config /etc/corral/corral.toml",
    ),
)
def init(options: Options) -> None:
    """Write a configuration for what is found on this machine: Slurm, OAR, or neither."""
    if options.nodes and options.attach:
        raise UsageError("--nodes and --attach exclude each other: a scheduler brings its own nodes")
    home = Home.own()
    path = find(home, options.config) or home.config_file
    lines, purpose, then = _cluster_lines(
        options.attach or (None if options.nodes else detect()), options.nodes
    )
    if os.path.lexists(path):
        if not options.force:
            raise CorralError(f"{path} exists; edit it, or replace it with `corral init --force`")
        if not path.is_file():
            raise CorralError(f"{path} is not a plain file; name another with --config")
        path.rename(f"{path}.old")
    if path == home.config_file:
        home.create()
    path.parent.mkdir(parents=True, exist_ok=True)
    # Private: passwords may be added to it.
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(_TEMPLATE.format(cluster=lines))
    say(f"Wrote {path}, for {purpose}.")
    say(f"Next: {then}")


@command(
    Argument("file", metavar="FILE", nargs="?", help="by default, the one in force"),
    JSON,
    examples=("corral config check", "corral config check new.toml"),
)
def check(options: Options) -> None:
    """Validate a configuration, and print it with every default filled in and its secrets hidden."""
    home = Home.own()
    named = options.file or options.config
    path = find(home, named)
    config = load(path, NO_CHOICES if named else Choices.recall(home))
    if options.json:
        show_json(as_data(config))
    else:
        print(resolved(config), end="", flush=True)
        note(f"{path} is valid." if path else "There is no configuration file; these are the defaults.")
