import csv
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backend.model.jobs import ENDED, ON_NODES, JobState
from backend.model.nodes import Source
from backend.model.rules import EVENT_TYPES, MAX_TRIES, OAR_RULES, Facts, Ruling, decide, guarded

NODES = ("n1", "n2", "n3")
FLAGS = ("by_checker", "heal", "resubmit", "stop_queues", "kill_job", "mail_admin", "notify_user")


def test_every_recorded_outcome():
    with open(Path(__file__).parents[1] / "data" / "event-outcomes.csv") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 1113
    assert {row["event"] for row in rows} == set(OAR_RULES)
    for row in rows:
        facts = Facts(
            state=JobState(row["state"]),
            job_nodes=NODES if row["has_nodes"] == "1" else (),
            event_nodes=("n2",),
            job_type=row["job_type"] or None,
            exit_status=int(row["exit_status"]),
            ran_seconds=int(row["ran_seconds"]),
            suspend=row["suspend"] or None,
            **{name: row[name] == "1" for name in ("reservation", "interactive", "resubmitted", "killed")},
        )
        assert decide(row["event"], facts) == Ruling(
            new_state=JobState(row["new_state"]),
            suspected=tuple(row["suspected"].split()),
            new_events=tuple(row["new_events"].split()),
            **{name: row[name] == "1" for name in FLAGS},
        ), row


def launching(**facts):
    return Facts(**{"state": JobState.LAUNCHING, "job_nodes": NODES, "event_nodes": ("n2",), **facts})


def test_a_suspension_that_fails_on_a_node_thaws_the_job():
    ruling = guarded("HOLD_RUNNING_JOB", launching(state=JobState.RUNNING, suspend="node_fails"))
    assert ruling == Ruling(new_state=JobState.RUNNING, thaw=True, new_events=("SUSPEND_ERROR",))


@pytest.mark.parametrize("event", ["CPUSET_ERROR", "SERVER_PROLOGUE_ERROR"])
def test_a_launch_failure_is_tried_three_times(event):
    rulings = [guarded(event, launching(tries=tries)) for tries in (1, 2, 3)]
    assert [ruling.resubmit for ruling in rulings] == [True, True, False]
    assert {ruling.new_state for ruling in rulings} == {JobState.ERROR}


def test_a_chain_of_exit_99_has_no_cap():
    facts = launching(
        state=JobState.FINISHING,
        job_type="idempotent",
        exit_status=99,
        ran_seconds=61,
        command_started=True,
        tries=500,
    )
    assert guarded("SWITCH_INTO_TERMINATE_STATE", facts).resubmit


def test_a_users_mistake_suspects_no_node():
    assert guarded("USER_ERROR", launching()) == Ruling(new_state=JobState.ERROR, clean_up_first=True)


def test_an_unreachable_node_touches_no_job():
    ruling = guarded("NODE_UNREACHABLE", launching(state=JobState.RUNNING))
    assert (ruling.new_state, ruling.suspected, ruling.resubmit) == (JobState.RUNNING, ("n2",), False)


def test_an_event_without_a_job_blames_the_nodes_it_names():
    ruling = guarded("PROLOGUE_ERROR", Facts(event_nodes=("n7",)))
    assert (ruling.new_state, ruling.suspected, ruling.source) == (None, ("n7",), Source.EVENT)
    assert not ruling.resubmit


any_facts = st.builds(
    Facts,
    state=st.sampled_from(JobState),
    job_nodes=st.sampled_from([(), NODES]),
    event_nodes=st.sampled_from([(), ("n2",)]),
    reservation=st.booleans(),
    resubmitted=st.booleans(),
    job_type=st.sampled_from([None, "idempotent", "noop"]),
    exit_status=st.sampled_from([None, 0, 99]),
    ran_seconds=st.sampled_from([0, 61]),
    killed=st.booleans(),
    suspend=st.sampled_from([None, "node_fails", "hook_fails", "bad_manager"]),
    command_started=st.booleans(),
    tries=st.integers(1, 4),
    cleaned_up=st.booleans(),
)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(any_facts)
def test_the_guards_hold_for_every_event(facts):
    for event in EVENT_TYPES:
        ruling = guarded(event, facts)
        assert not ruling.kill_job
        assert ruling.resubmit == ("RESUBMIT_JOB_AUTOMATICALLY" in ruling.new_events)
        if facts.state in ENDED:
            assert ruling.new_state is facts.state and not ruling.resubmit
        if ruling.resubmit:
            assert ruling.new_state in ENDED and not facts.killed and not facts.resubmitted
            if not event.startswith("SWITCH_INTO"):
                assert not facts.command_started and facts.tries < MAX_TRIES
        if facts.state in ON_NODES and ruling.new_state in ENDED and facts.has_nodes:
            assert ruling.clean_up_first or facts.cleaned_up
