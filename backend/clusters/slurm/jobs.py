"""Reading squeue's rows."""

import posixpath
import re
import time
from functools import lru_cache

from msgspec.structs import replace

from backend.clusters.attached import ids
from backend.clusters.attached.scheduler import Sighting, Sightings
from backend.clusters.slurm.hostlists import hosts
from backend.clusters.slurm.table import Table
from backend.model.errors import CorralError
from backend.model.jobs import ENDED, MAX_PATH, QUEUED, SHOWN_COMMAND, Ask, Job, JobState, Share

_FIELDS = (
    *("JobArrayID", "JobID", "State", "Reason", "Name", "UserName", "UserID", "Partition"),
    *("SubmitTime", "StartTime", "EndTime", "TimeLimit", "NumNodes", "NumCPUs", "tres-alloc"),
    *("NodeList", "BatchHost", "BatchFlag", "RestartCnt", "exit_code", "Command", "WorkDir", "StdOut"),
)
_WORDS = {
    JobState.WAITING: "PENDING REQUEUED REQUEUE_FED EXPEDITING",
    JobState.HOLD: "REQUEUE_HOLD SPECIAL_EXIT RESV_DEL_HOLD",
    JobState.LAUNCHING: "CONFIGURING POWER_UP_NODE",
    JobState.RUNNING: "RUNNING RESIZING SIGNALING STOPPED",
    JobState.SUSPENDED: "SUSPENDED",
    JobState.FINISHING: "COMPLETING STAGE_OUT",
    JobState.TERMINATED: "COMPLETED FAILED",
    JobState.ERROR: "CANCELLED TIMEOUT NODE_FAIL PREEMPTED BOOT_FAIL DEADLINE OUT_OF_MEMORY REVOKED",
}
_STATES = {word: state for state, words in _WORDS.items() for word in words.split()}
_HELD = re.compile(r"JobHeld\w+|JobHoldMaxRequeue|.*requeued[ _](in[ _])?held.*")
_NO_TIME = ("N/A", "NONE", "None", "Unknown")
_NO_LIMIT = ("UNLIMITED", "NOT_SET", "Partition_Limit", "INVALID")
_LAST_SIGNAL = 64


def job_table(*, with_sluid: bool) -> Table:
    """TimeUsed is last, so that it can be cut off: it alone changes while a job does not."""
    return Table("squeue", (*_FIELDS, *(["Sluid"] if with_sluid else []), "TimeUsed"))


class JobReader:
    """Parses only the rows that differ from the last listing's."""

    def __init__(self) -> None:
        self._known: dict[bytes, Sighting] = {}

    def read(self, table: Table, output: bytes) -> list[Sighting]:
        now, known, rows = time.time(), self._known, {}
        for row in table.rows(output):
            lasting = row[: row.rfind(b"\0")]
            try:
                rows[lasting] = known.get(lasting) or _sighting(table.values(row), now)
            except ValueError, CorralError:
                raise table.unreadable(row) from None
        self._known = rows
        return list(rows.values())


def by_label(sightings: list[Sighting]) -> Sightings:
    return {sighting.job.labels[0]: sighting for sighting in sightings}


def _sighting(row: dict[str, str], now: float) -> Sighting:
    id, number, word = row["JobArrayID"], str(int(row["JobID"])), row["State"]
    if not ids.is_id(id) or not re.fullmatch(r"[A-Z_]+", word):
        raise ValueError(id)
    nodes = hosts(row["NodeList"])
    state = _state(word, row["Reason"], bool(nodes))
    started = _time(row["StartTime"]) if nodes and state not in QUEUED else None
    batch = row["BatchFlag"] != "0"
    job = Job(
        key=0,
        id=id,
        labels=(number, row["Sluid"]) if row.get("Sluid") else (number,),
        run=int(row["RestartCnt"]),
        name=row["Name"],
        user=row["UserName"],
        uid=int(row["UserID"]),
        queue=row["Partition"],
        state=state,
        scheduler_state=word,
        reason=word.lower().replace("_", " ") if row["Reason"] in ("None", "") else row["Reason"],
        submitted=_time(row["SubmitTime"]) or 0,
        ask=_ask(row["NumNodes"], row["NumCPUs"], row["tres-alloc"], row["TimeLimit"]),
        cpus=_count(row["NumCPUs"]),
        array_size=ids.task_count(id),
        command="" if row["Command"] == "(null)" else row["Command"][:SHOWN_COMMAND],
        directory=row["WorkDir"],
        output=_output(row) if batch and started else None,
        shares=tuple(map(Share, sorted(nodes, key=row["BatchHost"].__ne__))) if started else (),
        started=started,
        ended=_time(row["EndTime"]) if state in ENDED else None,
        exit_status=_exit_status(row["exit_code"], state) if started and state in ENDED else None,
    )
    if state in ENDED and job.reason == row["Reason"]:
        job = replace(job, reason=f"{word.lower().replace('_', ' ')}: {job.reason}")
    ran = _seconds(row["TimeUsed"])
    return Sighting(job, ran=0 if ran is None else ran, seen=now, contained=batch)


def _state(word: str, reason: str, has_nodes: bool) -> JobState:
    if word == "PENDING" and _HELD.fullmatch(reason):
        return JobState.HOLD
    if word == "FAILED" and reason == "JobLaunchFailure":
        return JobState.ERROR
    return _STATES.get(word) or (JobState.RUNNING if has_nodes else JobState.WAITING)


def _time(text: str) -> float | None:
    return None if text in _NO_TIME else float(int(text))


def _seconds(text: str) -> float | None:
    """[[DAYS-]HOURS:]MINUTES:SECONDS"""
    if text in _NO_LIMIT:
        return None
    parts = map(int, reversed(re.split("[-:]", text)))
    return float(sum(part * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False)))


def _count(text: str) -> int:
    """A waiting job may ask for a range, or for so many that Slurm prints a negative number."""
    return int(text.partition("-")[0]) if not text.startswith("-") else 1


@lru_cache(maxsize=4096)
def _ask(nodes: str, cpus: str, tres: str, limit: str) -> Ask:
    count = max(1, _count(nodes))
    memory = re.search(r"(?:^|,)mem=([\d.]+)([KMGTP]?)", tres)
    total = float(memory[1]) * 1024 ** (1 + "KMGTP".index(memory[2] or "M")) if memory else 0
    return Ask(
        nodes=count, cpus=-(-_count(cpus) // count), mem=int(total / count) or None, time=_seconds(limit)
    )


def _exit_status(text: str, state: JobState) -> int | None:
    """A wait status in 22.05, and CODE:SIGNAL in later releases."""
    if not text:
        return None
    code, signal = map(int, text.split(":")) if ":" in text else (int(text) >> 8 & 255, int(text) & 127)
    if signal:
        return 128 + signal if signal <= _LAST_SIGNAL else None
    return None if state is JobState.ERROR and not code else code


def _output(row: dict[str, str]) -> str | None:
    """Expands sbatch's file name pattern, as of the batch step."""
    array, _, task = row["JobArrayID"].partition("_")
    number, pattern = row["JobID"], row["StdOut"]
    if pattern in ("", "(null)", f"{row['WorkDir']}/slurm-{number}.out"):  # 22.05 says so of arrays too
        pattern = "slurm-%A_%a.out" if task else "slurm-%j.out"
    numbers = {"A": array if task else number, "a": task or "4294967294", "j": number, "J": number}
    numbers |= {"b": task[-1:] or "4", "n": "0", "t": "0"}
    words = {"%": "%", "N": row["BatchHost"], "s": "batch", "u": row["UserName"], "x": row["Name"]}
    words |= {"r": row["RestartCnt"], "S": row.get("Sluid", "%S")}

    def expand(match: re.Match[str]) -> str:
        if match[2] in numbers:
            return numbers[match[2]].zfill(min(int(match[1] or 0), 10))
        return words.get(match[2], match[0])

    path = pattern.replace("\\", "") if "\\" in pattern else re.sub(r"%(\d{0,4})(.)", expand, pattern)
    return posixpath.join(row["WorkDir"], path) if len(path) <= MAX_PATH else None  # %x%x... makes megabytes
