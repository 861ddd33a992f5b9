"""The node's jobs: answers the server's requests, and adopts what an earlier agent left."""

from __future__ import annotations

import json
import os
import threading
from contextlib import suppress
from typing import Any, cast

from .. import procfs
from ..containment.base import describe
from ..containment.choose import Site, choose_site, open_driver
from ..keys.service import JobKeys
from ..log import log
from ..loop import guarded
from ..protocol import Change, Ended, Exec, HeldJob, Inventory, JobSettings, Prepare, Start, Tally
from ..runtime import Agent, Call, Refusal
from ..sampler import Sampler
from ..topology import read_hardware
from . import belongings, clock, ending, running
from .host import Host
from .job import Job
from .record import Record
from .workspace import write_node_file

_DRIFT_SECONDS = 30.0
_MOST_REMEMBERED = 10_000


class Jobs:
    def __init__(self, agent: Agent, sampler: Sampler) -> None:
        self._host = Host(agent, sampler, JobKeys(agent, self.join, self._goes_by_ancestry))
        self._folder = f"{agent.folder}/jobs"
        self._site: Site | None = None
        self._lock = threading.RLock()
        self._jobs: dict[str, Job] = {}
        self._strangers: dict[str, int] = {}  # populated cgroups without a record, and their uids
        self._ended: dict[str, None] = {}  # since the last greeting, so that a late request is refused
        agent.on_hello("jobs", self._hello)
        agent.on_shutdown(self._shut_down)
        agent.handle("prepare", lambda call, **spec: self._prepare(cast(Prepare, spec)))
        agent.handle("start", lambda call, **args: running.start(self._job(args["job"]), cast(Start, args)))
        agent.handle("exec", self._exec)
        agent.handle("attach", lambda call, job, size: running.attach(self._job(job), call, size))
        agent.handle("freeze", lambda call, job: self._job(job).freeze())
        agent.handle("thaw", lambda call, job: self._job(job).thaw())
        agent.handle("signal", lambda call, job, signal: self._job(job).signal(signal))
        agent.handle("set", lambda call, **args: self._job(args["job"]).change(cast(Change, args)))
        agent.handle("job_clock", lambda call, job: clock.read(self._job(job)))
        agent.handle("set_clock", lambda call, job, ran, release: clock.correct(self._job(job), ran, release))
        agent.handle("expire", lambda call, job: clock.expire(self._job(job)))
        agent.handle("tally", lambda call, job: self._tally(job))
        agent.handle("end", lambda call, job, note=None: self._end(job, note or ""))
        agent.handle("forget", lambda call, job: self._forget(job))

    def pids(self) -> set[int]:
        """Of every process that is in a job."""
        groups = [job.group for job in list(self._jobs.values()) if not job.record.cleaned]
        return {pid for group in groups for pid in group.pids()}

    def leftovers(self) -> list[str]:
        """What ended jobs have left, and what belongs to no job, in words."""
        if self._site is None:
            return []
        found = [
            f"job {job.id} has ended, but {job.record.ended['failures'][0][1]}"
            for job in list(self._jobs.values())
            if job.record.ended and job.record.concluded and not job.record.cleaned
        ]
        for job, uid in self._find_strangers().items():
            processes = ", ".join(describe(self._host.driver.job(job, uid).pids()))
            found.append(f"the cgroup of job {job}, which the agent does not know, holds {processes}")
        return found

    def join(self, job: str, pid: int) -> dict[str, str]:
        """Puts a running process into a job, and returns the job's variables. The caller checks its uid."""
        return running.join(self._job(job), pid)

    def _goes_by_ancestry(self) -> bool:
        return self._host.driver.name == "processes"

    def _hello(self, settings: JobSettings) -> Inventory:
        host = self._host
        with self._lock:
            host.settings = settings
            self._ended.clear()
            if self._site is None:
                self._adopt()
            if self._site is None or not (self._jobs or self._find_strangers()):
                self._choose_driver()
            held = {job: _stranger() for job in self._find_strangers()}
            jobs = [job for job in self._jobs.values() if not job.record.forgotten]
        host.spawner.ready()
        held.update({job.id: _held(job.record) for job in jobs})
        return Inventory(hardware=self._hardware(), jobs=held)

    def _choose_driver(self) -> None:
        host, settings = self._host, self._host.settings
        name = f"corral-{host.name}"
        try:
            site = choose_site(name, settings["containment"], settings["cgroup"], host.agent.delegated)
            driver = open_driver(site)
        except OSError as error:
            if settings["cgroup"]:
                raise Refusal(f"cannot use cluster.cgroup: {error}") from error
            log(f"cannot use cgroups: {error}")
            site = Site(driver="processes", roots={})
            driver = open_driver(site)
        if site != self._site:
            if self._site:
                host.driver.close()
            with suppress(OSError), open(f"{host.agent.folder}/containment.json", "w") as file:
                json.dump(site, file)
        host.driver, self._site = driver, site

    def _adopt(self) -> None:
        host = self._host
        try:
            site = json.loads(procfs.read_file(f"{host.agent.folder}/containment.json") or b"")
            host.driver, self._site = open_driver(site), site
        except (OSError, ValueError):
            self._choose_driver()
        for name in os.listdir(self._folder) if os.path.isdir(self._folder) else ():
            guarded(self._adopt_job, name)
        alive = {*self._jobs, *self._find_strangers()}
        guarded(host.keys.adopt, alive)
        guarded(host.workspaces.prune, host.settings["tmp_root"], alive)
        guarded(host.users.prune, alive)
        host.loop.call_later(_DRIFT_SECONDS, self._watch_for_drift)

    def _adopt_job(self, name: str) -> None:
        record = Record.load(f"{self._folder}/{name}")
        if record is None:
            Record(f"{self._folder}/{name}").delete()
            return
        job = Job(self._host, name, record)
        if not record.prepared:
            ending.undo(job)
            return
        self._jobs[name] = job
        if record.ended:
            job.ending = ""
        if record.cleaned:
            self._drop_if_done(job)
            return
        running.adopt(job)
        if record.concluded:
            ending.retry_cleaning(job, self._drop_if_done)

    def _find_strangers(self) -> dict[str, int]:
        """Also removes the empty cgroups that belong to no job."""
        driver = self._host.driver
        with self._lock:
            self._strangers = {}
            for job, uid in driver.existing().items():
                if job not in self._jobs:
                    group = driver.job(job, uid)
                    if group.pids():
                        self._strangers[job] = uid
                    else:
                        with suppress(OSError):
                            group.remove()
            return dict(self._strangers)

    def _hardware(self) -> dict[str, object]:
        host, usable, hardware = self._host, self._host.driver.cpus(), read_hardware()
        cpus = [cpu for cpu in hardware["cpus"] if cpu["cpu"] in usable]
        return {
            **hardware,
            "cpus": [{**cpu, "mems": host.driver.usable_mems(cpu["mems"])} for cpu in cpus],
            "devices": [{"name": device["name"], "kind": device["kind"]} for device, _ in host.devices()],
            "containment": host.driver.name,
            "lacks": host.driver.lacks,
        }

    def _job(self, job: str) -> Job:
        if found := self._jobs.get(job):
            return found
        raise Refusal(f"job {job} {'has ended' if job in self._ended else 'is not'} on {self._host.node}")

    def _prepare(self, spec: Prepare) -> None:
        name, node = spec["job"], self._host.node
        if not (name.isascii() and name.replace("_", "").isalnum() and len(name) <= 32):
            raise Refusal(f"{name[:40]!r} is not a job's id")
        belongings.check_user(spec)
        with self._lock:
            job = self._jobs.get(name)
            if name in self._ended or (job and job.ending is not None):
                raise Refusal(f"job {name} has ended on {node}")
            if job is None:
                if name in self._strangers and name in self._find_strangers():
                    raise Refusal(f"a cgroup of an earlier job {name} still holds processes", "CPUSET_ERROR")
                job = self._jobs[name] = Job(self._host, name, self._new_record(spec))
        with job.phase:
            if self._jobs.get(name) is not job:
                return self._prepare(spec)  # the attempt that this one waited for has failed
            if not job.record.prepared:
                self._prepare_new(job, spec)
            elif not job.record.started:
                write_node_file(job.record.workspace, spec["nodes"])

    def _prepare_new(self, job: Job, spec: Prepare) -> None:
        try:
            if job.ending is not None:
                raise Refusal(f"job {job.id} has ended on {self._host.node}")
            job.prepare(spec)
        except Exception:
            guarded(ending.undo, job)
            with self._lock:
                del self._jobs[job.id]
            raise

    def _new_record(self, spec: Prepare) -> Record:
        host, record = self._host, Record(f"{self._folder}/{spec['job']}")
        record.uid, record.gid, record.user = spec["uid"], spec["gid"], spec["user"]
        record.temp_uid = spec["temp_uid"]
        record.cpus, record.mems = spec["cpus"], spec["mems"]
        record.limits, record.on_limit = spec["limits"], spec["on_limit"]
        record.first = not spec["nodes"] or spec["nodes"][0][0] == host.node
        record.workspace = host.workspaces.path_for(host.settings["tmp_root"], spec["job"])
        return record

    def _exec(self, call: Call, **args: Any) -> None:
        running.run_step(self._job(args["job"]), call, cast(Exec, args))

    def _tally(self, name: str) -> Tally:
        job = self._jobs.get(name)
        if job is None or not job.record.prepared:
            return Tally(usage={}, tasks=[])
        if ended := job.record.ended:
            return Tally(usage=ended["usage"], tasks=job.record.final_tallies())
        job.check_drift()
        usage, tasks = job.tally(self._host.sampler.usage(name))
        return Tally(usage=usage, tasks=tasks)

    def _end(self, name: str, note: str) -> Ended:
        with self._lock:
            self._ended[name] = None
            if len(self._ended) > _MOST_REMEMBERED:
                del self._ended[next(iter(self._ended))]
            job, uid = self._jobs.get(name), self._strangers.get(name)
        if job:
            return ending.end(job, note, self._drop_if_done)
        answer = ending.nothing_ended()
        if uid is not None:  # the server knows it, so only the agent's record was lost
            problems = ending.remove_group(
                self._host.driver.job(name, uid), self._host.settings["cleanup_timeout"]
            )
            answer["failures"] = [("CPUSET_CLEAN_ERROR", problem) for problem in problems]
            with self._lock:
                alive = {*self._jobs, *self._find_strangers()}
                self._host.workspaces.prune(self._host.settings["tmp_root"], alive)
        return answer

    def _forget(self, name: str) -> None:
        job = self._jobs.get(name)
        if job and job.record.concluded:
            with job.phase:
                job.record.forgotten = True
                if not job.record.cleaned:
                    job.record.save()
                self._drop_if_done(job)

    def _drop_if_done(self, job: Job) -> None:
        if job.record.cleaned and job.record.forgotten:
            with self._lock:
                if self._jobs.get(job.id) is job:
                    job.record.delete()
                    del self._jobs[job.id]
                    job.steps = {}  # they refer back to it, and would keep its terminal open

    def _watch_for_drift(self) -> None:
        def check() -> None:
            for job in list(self._jobs.values()):
                guarded(job.check_drift)

        loop = self._host.loop
        loop.call_later(_DRIFT_SECONDS, self._watch_for_drift)
        if self._jobs:
            loop.in_thread(check)

    def _shut_down(self) -> None:
        for name, job in list(self._jobs.items()):
            guarded(self._end, name, "job killed: corral was stopped")
            guarded(ending.clean_again, job)  # no later try will come
        self._host.spawner.close()
        if self._site:
            self._find_strangers()
            self._host.driver.close()


def _held(record: Record) -> HeldJob:
    ended = record.ended is not None
    return HeldJob(
        frozen=record.frozen,
        paused=record.paused,
        overdue=record.overdue,
        started=record.started,
        ended=ended,
        known=True,
    )


def _stranger() -> HeldJob:
    return HeldJob(frozen=False, paused=False, overdue=False, started=False, ended=False, known=False)
