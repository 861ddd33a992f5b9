"""What an event does to its job, to nodes and to the queues.

`decide` gives OAR's answer, under OAR's event names. `guarded` is what corral acts on.
"""

from enum import Enum, auto
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from backend.model.jobs import ENDED, ON_NODES, JobState, JobType
from backend.model.nodes import Source

MAX_TRIES = 3  # of a job that fails before its command starts
AGAIN_EXIT_STATUS = 99  # with which an idempotent job asks to run again
AGAIN_AFTER_SECONDS = 60

SuspendFault = Literal["node_fails", "hook_fails", "bad_manager"]


class Facts(Struct, frozen=True, kw_only=True):
    """The job as it is before the event."""

    state: JobState | None = None  # None: the event names no job
    job_nodes: tuple[str, ...] = ()  # the first runs the command
    event_nodes: tuple[str, ...] = ()
    reservation: bool = False
    interactive: bool = False
    resubmitted: bool = False
    job_type: JobType | None = None
    exit_status: int | None = None
    ran_seconds: float = 0
    killed: bool = False
    suspend: SuspendFault | None = None  # how the suspension went wrong
    command_started: bool = False  # or may have
    tries: int = 1  # this one included
    cleaned_up: bool = False

    @property
    def has_nodes(self) -> bool:
        return bool(self.job_nodes)

    @property
    def may_run_again(self) -> bool:
        return self.state is not None and not (self.reservation or self.interactive or self.resubmitted)


class Ruling(Struct, frozen=True, kw_only=True):
    new_state: JobState | None
    suspected: tuple[str, ...] = ()
    by_checker: bool = False  # the next passing check lifts the suspicion
    heal: bool = False
    resubmit: bool = False
    stop_queues: bool = False
    kill_job: bool = False
    mail_admin: bool = False
    notify_user: bool = False
    new_events: tuple[str, ...] = ()
    # Set by the guards only.
    thaw: bool = False  # on every node of the job
    clean_up_first: bool = False  # the job stays Finishing, with its CPUs, until its nodes are clean

    @property
    def source(self) -> Source:
        return Source.CHECKER if self.by_checker else Source.EVENT


class Blame(Enum):
    """Which nodes an event makes Suspected."""

    NAMED = auto()  # those that the event names
    CHECKED = auto()  # the same, until they pass a check
    FIRST = auto()  # the job's first node
    ALL = auto()  # all of the job's nodes
    LATER = auto()  # none yet: the clean-up will tell which


class Rule(Struct, frozen=True):
    ends: JobState | None = None
    blames: Blame | None = None
    retry: bool = False
    spares_reservation: bool = False  # one that has nodes goes on with those that are left
    stops_queues: bool = False
    on_exit: bool = False  # an idempotent job may ask to run again
    tells_user: bool = False


_ERROR, _TERMINATED = JobState.ERROR, JobState.TERMINATED
_NAMED, _CHECKED, _FIRST, _ALL, _LATER = Blame

# fmt: off
OAR_RULES = {
    # event                                     ends as      blames
    "SWITCH_INTO_TERMINATE_STATE":         Rule(_TERMINATED, None,     on_exit=True),
    "SWITCH_INTO_ERROR_STATE":             Rule(_ERROR,      None,     on_exit=True),
    "PING_CHECKER_NODE_SUSPECTED":         Rule(_ERROR,      _CHECKED, retry=True, spares_reservation=True),
    "PING_CHECKER_NODE_SUSPECTED_END_JOB": Rule(None,        _CHECKED),
    "CPUSET_ERROR":                        Rule(_ERROR,      _NAMED,   retry=True, spares_reservation=True),
    "CPUSET_CLEAN_ERROR":                  Rule(_TERMINATED, _NAMED),
    "SUSPEND_ERROR":                       Rule(None,        _NAMED),
    "RESUME_ERROR":                        Rule(None,        _NAMED),
    "PROLOGUE_ERROR":                      Rule(_ERROR,      _ALL,     retry=True),
    "EPILOGUE_ERROR":                      Rule(_TERMINATED, _ALL),
    "FORCE_TERMINATE_FINISHING_JOB":       Rule(_ERROR,      _ALL),
    "CANNOT_WRITE_NODE_FILE":              Rule(_ERROR,      _FIRST,   retry=True),
    "CANNOT_WRITE_PID_FILE":               Rule(_ERROR,      _FIRST,   retry=True),
    "CANNOT_CREATE_TMP_DIRECTORY":         Rule(_ERROR,      _FIRST,   retry=True),
    "USER_SHELL":                          Rule(_ERROR,      _FIRST,   retry=True),
    "LAUNCHING_OAREXEC_TIMEOUT":           Rule(_ERROR,      _FIRST,   retry=True),
    "SSH_TRANSFER_TIMEOUT":                Rule(_ERROR,      _FIRST),
    "BAD_HASHTABLE_DUMP":                  Rule(_ERROR,      _FIRST),
    "EXIT_VALUE_OAREXEC":                  Rule(_ERROR,      _FIRST),
    "EXTERMINATE_JOB":                     Rule(_ERROR,      _LATER),
    "RESERVATION_NO_NODE":                 Rule(_ERROR,      None),
    "SERVER_PROLOGUE_ERROR":               Rule(None,        None,     retry=True),
    "SERVER_PROLOGUE_TIMEOUT":             Rule(_ERROR,      None,     retry=True, stops_queues=True),
    "SERVER_PROLOGUE_EXIT_CODE_ERROR":     Rule(_ERROR,      None,     retry=True, stops_queues=True),
    "SERVER_EPILOGUE_TIMEOUT":             Rule(_ERROR,      None,     stops_queues=True),
    "SERVER_EPILOGUE_EXIT_CODE_ERROR":     Rule(_ERROR,      None,     stops_queues=True),
    "FRAG_JOB_REQUEST":                    Rule(None,        None,     tells_user=True),
    "HOLD_WAITING_JOB":                    Rule(),  # these three: see MOVES
    "HOLD_RUNNING_JOB":                    Rule(),
    "RESUME_JOB":                          Rule(),
}

OWN_RULES = {
    "USER_ERROR":                          Rule(_ERROR,      None),
    "NODE_UNREACHABLE":                    Rule(None,        _CHECKED),
}

MOVES: dict[tuple[str, JobState | None], JobState] = {
    ("HOLD_WAITING_JOB", JobState.WAITING):   JobState.HOLD,
    ("HOLD_WAITING_JOB", JobState.RESUMING):  JobState.SUSPENDED,
    ("HOLD_RUNNING_JOB", JobState.WAITING):   JobState.HOLD,
    ("HOLD_RUNNING_JOB", JobState.RESUMING):  JobState.SUSPENDED,
    ("HOLD_RUNNING_JOB", JobState.RUNNING):   JobState.SUSPENDED,
    ("RESUME_JOB",       JobState.SUSPENDED): JobState.RESUMING,
    ("RESUME_JOB",       JobState.HOLD):      JobState.WAITING,
}

FAILED_SUSPENSIONS: dict[SuspendFault, Ruling] = {
    "node_fails":  Ruling(new_state=JobState.RUNNING,  kill_job=True,   new_events=("SUSPEND_ERROR",)),
    "hook_fails":  Ruling(new_state=JobState.RESUMING, mail_admin=True, new_events=("SUSPEND_SCRIPT_ERROR",)),
    "bad_manager": Ruling(new_state=JobState.RUNNING,  new_events=("SUSPEND_RESUME_MANAGER_FILE",)),
}
# fmt: on

RULES = OAR_RULES | OWN_RULES
EVENT_TYPES = tuple(sorted(RULES))
RESUBMITTED = "RESUBMIT_JOB_AUTOMATICALLY"
_ONLY_LOGGED = Rule()


def decide(event: str, facts: Facts) -> Ruling:
    """OAR's ruling. An event that it has no rule for changes nothing."""
    return _apply(OAR_RULES.get(event, _ONLY_LOGGED), event, facts)


def guarded(event: str, facts: Facts) -> Ruling:
    rule = RULES.get(event, _ONLY_LOGGED)
    ruling = _apply(rule, event, facts)
    ruling = _thaw_rather_than_kill(ruling, facts)
    ruling = _never_run_twice(ruling, rule, facts)
    return _clean_up_before_ending(ruling, facts)


def _apply(rule: Rule, event: str, facts: Facts) -> Ruling:
    suspending = event == "HOLD_RUNNING_JOB" and facts.state is JobState.RUNNING
    if suspending and facts.suspend and facts.job_type != "noop":
        return FAILED_SUSPENSIONS[facts.suspend]
    suspected = _suspects(rule.blames, facts)
    resubmit = facts.may_run_again and (rule.retry or (rule.on_exit and _asks_to_run_again(facts)))
    raised = {"LOG_SUSPECTED": rule.blames in (_FIRST, _ALL, _LATER), RESUBMITTED: resubmit}
    return Ruling(
        new_state=_new_state(rule, event, facts),
        suspected=suspected,
        by_checker=rule.blames is _CHECKED,
        heal=bool(suspected),
        resubmit=resubmit,
        stop_queues=rule.stops_queues,
        # OAR reports a failure of the first node even for a job that has none.
        mail_admin=bool(suspected) or rule.stops_queues or rule.blames is _FIRST,
        notify_user=rule.tells_user,
        new_events=tuple(name for name, is_raised in raised.items() if is_raised),
    )


def _new_state(rule: Rule, event: str, facts: Facts) -> JobState | None:
    spared = rule.spares_reservation and facts.reservation and facts.has_nodes
    if facts.state is None or facts.state in ENDED or spared:
        return facts.state
    return rule.ends or MOVES.get((event, facts.state), facts.state)


def _suspects(blame: Blame | None, facts: Facts) -> tuple[str, ...]:
    if blame is None or blame is _LATER:
        return ()
    # A site's script may raise a job's event about nodes alone.
    if blame in (_NAMED, _CHECKED) or facts.state is None:
        return tuple(dict.fromkeys(facts.event_nodes))
    return facts.job_nodes[:1] if blame is _FIRST else tuple(dict.fromkeys(facts.job_nodes))


def _asks_to_run_again(facts: Facts) -> bool:
    return (
        facts.job_type == "idempotent"
        and facts.exit_status == AGAIN_EXIT_STATUS
        and facts.ran_seconds > AGAIN_AFTER_SECONDS
        and not facts.killed
    )


def _thaw_rather_than_kill(ruling: Ruling, facts: Facts) -> Ruling:
    half_frozen = facts.suspend is not None and ruling is FAILED_SUSPENSIONS[facts.suspend]
    if half_frozen and ruling.new_state is JobState.RUNNING:
        return replace(ruling, kill_job=False, thaw=True)
    return ruling


def _never_run_twice(ruling: Ruling, rule: Rule, facts: Facts) -> Ruling:
    if not ruling.resubmit:
        return ruling
    if facts.state not in ENDED:
        if rule.on_exit:
            return ruling
        if not facts.command_started:
            ruling = replace(ruling, new_state=JobState.ERROR)
            if facts.tries < MAX_TRIES and not facts.killed:
                return ruling
    return replace(ruling, resubmit=False, new_events=tuple(e for e in ruling.new_events if e != RESUBMITTED))


def _clean_up_before_ending(ruling: Ruling, facts: Facts) -> Ruling:
    leaves_nodes = facts.state in ON_NODES and ruling.new_state in ENDED and facts.has_nodes
    return replace(ruling, clean_up_first=True) if leaves_nodes and not facts.cleaned_up else ruling
