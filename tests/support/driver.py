"""Drives a running server through its socket, which is much quicker than a command a step."""

from contextlib import contextmanager
from pathlib import Path

from backend.api.jobs import ActOnJobs, JobAction, ListJobs, ListProcesses, ShowJob, Submit, WaitForJob
from backend.api.nodes import ActOnNodes, ListNodes, ListQueues, NodeAction, SetQueues
from backend.api.server import ListEvents, PostEvent
from backend.model.jobs import Ask, JobState, Launch
from backend.model.nodes import NodeState
from tests.support.corral import Corral
from tests.support.waiting import PATIENCE, wait_until

FOREVER = "exec sleep 1000"


def launch(script, directory):
    return Launch(
        command=[b"sh", b"-c", script.encode()], directory=str(directory), environment=[b"PATH=/usr/bin:/bin"]
    )


class Driver:
    def __init__(self, corral):
        self.corral = corral
        self.work = corral.work

    def all(self, request):
        with self.corral.client() as client:
            client.socket.settimeout(PATIENCE)
            return list(client.stream(request))

    def one(self, request):
        (item,) = self.all(request)
        return item

    def submit(self, script=FOREVER, *, queue=None, hold=False, **ask):
        return self.one(Submit(launch=launch(script, self.work), ask=Ask(**ask), queue=queue, hold=hold)).id

    def start(self, script=FOREVER, **ask):
        return self.wait(self.submit(script, **ask), "Running").id

    def wait(self, id, state=None):
        return self.one(WaitForJob(id=id, state=state and JobState(state)))

    def detail(self, id):
        return self.one(ShowJob(id=id))

    def job(self, id):
        return self.detail(id).row

    def jobs(self, finished=False):
        return [row for page in self.all(ListJobs(finished=finished)) for row in page]

    def reason(self, id, text):
        """The job, once its reason has that text."""
        return wait_until(
            lambda: text in (job := self.job(id)).reason and job, f"{text!r} in job {id}'s reason"
        )

    def cpus(self, id):
        return {share.node: set(share.cpus) for share in self.detail(id).shares}

    def pids(self, id):
        return wait_until(lambda: [process.pid for process in self.one(ListProcesses(id=id)).processes])

    def attempt(self, verb, id, **options):
        return self.one(ActOnJobs(action=JobAction(verb=verb, **options), ids=[id]))

    def act(self, verb, id, **options):
        outcome = self.attempt(verb, id, **options)
        assert outcome.ok, outcome
        return outcome.message

    def node(self, name):
        return self.one(ListNodes(nodes=name))[0]

    def wait_for_node(self, name, state):
        return wait_until(lambda: (node := self.node(name)).state == state and node, f"{name} to be {state}")

    def act_on_nodes(self, nodes, verb, state=None, **options):
        action = NodeAction(verb=verb, state=state and NodeState(state), **options)
        return self.all(ActOnNodes(action=action, nodes=nodes))

    def queues(self):
        return {queue.name: queue for queue in self.one(ListQueues())}

    def events(self, job=None, node=None):
        return [event for page in self.all(ListEvents(job=job, node=node, limit=None)) for event in page]

    def types(self, job=None, node=None):
        return [event.type for event in self.events(job, node)]

    def post(self, type, job=None, nodes=None):
        return self.one(PostEvent(type=type, job=job, nodes=nodes))

    def reset(self):
        """No jobs, every node in service and every queue started."""
        while ids := [job.id for job in self.jobs()]:
            self.all(ActOnJobs(action=JobAction(verb="kill"), ids=ids))
        names = ",".join(node.name for node in self.one(ListNodes()))
        self.act_on_nodes(names, "undrain")
        self.act_on_nodes(names, "state", "Alive")
        self.all(SetQueues(name=None, started=True))


@contextmanager
def local_cluster(config="", nodes=2):
    """WORK in the configuration stands for the folder where jobs run."""
    with Corral() as corral:
        corral.configure(config.replace("WORK", str(corral.work)))
        yield Driver(corral.up("--local-nodes", nodes))


def is_frozen(pid):
    """By the kernel's own files, whichever driver froze it."""
    process = Path(f"/proc/{pid}")
    for line in (process / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        v1, v2 = (
            Path(f"/sys/fs/cgroup/freezer{path}/freezer.state"),
            Path(f"/sys/fs/cgroup{path}/cgroup.events"),
        )
        if controllers == "freezer" and v1.exists() and v1.read_text() == "FROZEN\n":
            return True
        if not controllers and v2.exists() and "frozen 1" in v2.read_text():
            return True
    return (process / "stat").read_text().rpartition(") ")[2][0] == "T"
