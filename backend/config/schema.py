"""The configuration's keys and defaults."""

from typing import Literal

from backend.config.attach import Attach
from backend.config.health import Healing, Health, Notify
from backend.config.history import History, Prometheus, Sensor
from backend.config.ssh import Ssh
from backend.config.values import Duration, Positive, Section


class Cluster(Section, kw_only=True):
    kind: Literal["native", "slurm", "oar"] = "native"
    nodes: tuple[str, ...] = ()  # node sets; none means the one node "local"
    transport: Literal["ssh", "local"] | None = None  # ssh where nodes are named or discovered
    containment: Literal["auto", "processes"] = "auto"
    jobs_per_cpu: Positive = 1
    admin_group: str | None = None
    python: str = "python3"  # on the nodes
    cgroup: str | None = None  # a subtree for the agents, where systemd does not run

    @property
    def is_local(self) -> bool:
        """Whether the agents run on this machine, without SSH."""
        return self.transport == "local" if self.transport else self.kind == "native" and not self.nodes


class Database(Section, kw_only=True):
    dsn: str | None = None
    user: str | None = None  # runs the embedded server when corral is root


class Jobs(Section, kw_only=True):
    kill_grace: Duration = Duration(10)  # from SIGTERM to SIGKILL at the walltime
    launch_timeout: Duration = Duration(60)
    freeze_timeout: Duration = Duration(10)
    cleanup_timeout: Duration = Duration(30)
    max_processes: Positive = 32768  # of a job on a node
    tmp_root: str = "/tmp"  # on each node; holds each job's TMPDIR
    temp_uids: tuple[Positive, Positive] | None = None  # first and last


class Hooks(Section, kw_only=True):
    """Shell commands. The first two run on each node of a job, the others on the server."""

    node_prologue: str | None = None
    node_epilogue: str | None = None
    server_prologue: str | None = None
    server_epilogue: str | None = None
    post_suspend: str | None = None
    pre_resume: str | None = None
    timeout: Duration = Duration(60)


class Queue(Section, kw_only=True):
    name: str
    priority: int = 0  # higher goes first
    nodes: str | None = None
    max_time: Duration | None = None


class Device(Section, kw_only=True):
    name: str
    paths: tuple[str, ...]
    kind: str = "gpu"
    nodes: str | None = None  # by default, every node that has the paths


class Config(Section, kw_only=True):
    cluster: Cluster = Cluster()
    ssh: Ssh = Ssh()
    database: Database = Database()
    jobs: Jobs = Jobs()
    hooks: Hooks = Hooks()
    queues: tuple[Queue, ...] = (Queue(name="default"),)  # the first is the default
    devices: tuple[Device, ...] = ()
    health: Health = Health()
    healing: Healing = Healing()
    notify: Notify = Notify()
    history: History = History()
    sensors: tuple[Sensor, ...] = ()
    prometheus: Prometheus = Prometheus()
    attach: Attach = Attach()


class Settings:
    """Holds the configuration in force, which a reload replaces."""

    def __init__(self, config: Config) -> None:
        self.config = config
