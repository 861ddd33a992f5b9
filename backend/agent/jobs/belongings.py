"""What a job is given on a node besides its containment: a user, a folder, a node file, and the hooks."""

from __future__ import annotations

import os

from ..accounts import account_of
from ..log import log
from ..protocol import Prepare
from ..runtime import Refusal
from . import workspace
from .host import Host, OnStart
from .record import Record


def provide(host: Host, record: Record, spec: Prepare) -> None:
    """Fills in `record.variables`. After a Refusal, `release` undoes what was done."""
    job, folder = spec["job"], record.workspace
    record.variables = {
        "CORRAL_JOB_ID": job,
        "CORRAL_NODE": host.node,
        "CORRAL_NODEFILE": workspace.node_file(folder),
        "CORRAL_DEVICES": ",".join(spec["devices"]),
        "TMPDIR": workspace.tmpdir(folder),
    }
    if record.temp_uid is not None:
        try:
            name = host.users.create(job, record.temp_uid, record.uid, record.gid)
        except Refusal as refusal:
            raise Refusal(refusal.message, refusal.event or "CPUSET_ERROR") from refusal
        record.variables.update(USER=name, LOGNAME=name)
    workspace.create_workspace(folder, record.runs_as, record.gid)
    workspace.write_node_file(folder, spec["nodes"])
    if spec["key"]:
        record.variables.update(host.keys.install(job, record.uid, record.gid, record.runs_as, spec["key"]))


def release(host: Host, record: Record, job: str) -> list[str]:
    """To be called once its processes are dead. Returns what could not be removed."""
    problems = []
    host.keys.remove(job)
    try:
        workspace.remove_workspace(record.workspace)
    except OSError as error:
        problems.append(f"cannot remove {record.workspace}: {error.strerror}")
    if record.temp_uid is not None:
        try:
            host.users.remove(job)
        except Refusal as refusal:
            problems.append(refusal.message)
    for problem in problems:
        log(f"job {job}: {problem}")
    return problems


def run_prologue(host: Host, record: Record, on_start: OnStart) -> str | None:
    """Returns what went wrong, if anything did."""
    return host.run_hook("prologue", host.settings["prologue"], _hook_variables(record), on_start)


def run_epilogue(host: Host, record: Record, exit_status: int | None) -> str | None:
    """Returns what went wrong, if anything did."""
    status = "" if exit_status is None else str(exit_status)
    variables = {**_hook_variables(record), "CORRAL_EXIT_STATUS": status}
    return host.run_hook("epilogue", host.settings["epilogue"], variables)


def _hook_variables(record: Record) -> dict[str, str]:
    """A hook runs as the agent's user, so its TMPDIR is not the job's, which another user can write to."""
    return {
        **{name: value for name, value in record.variables.items() if name.startswith("CORRAL_")},
        "CORRAL_JOB_USER": record.user,
        "CORRAL_JOB_UID": str(record.runs_as),
        "CORRAL_JOB_TMPDIR": workspace.tmpdir(record.workspace),
        "CORRAL_CPUS": ",".join(map(str, record.cpus)),
    }


def check_user(spec: Prepare) -> None:
    if os.geteuid() != 0 and (spec["uid"] != os.geteuid() or spec["temp_uid"] is not None):
        wanted = "temporary users" if spec["temp_uid"] is not None else f"jobs of {spec['user']}"
        raise Refusal(
            f"the agent runs as uid {os.geteuid()}, not root, so it cannot run {wanted}", "USER_ERROR"
        )
    if spec["temp_uid"] is not None and not account_of(spec["uid"]):
        raise Refusal(f"{spec['user']} has no account here to make a temporary user from", "USER_ERROR")
