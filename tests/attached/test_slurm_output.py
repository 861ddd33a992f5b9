"""Reading squeue and sinfo, in the forms that Slurm 22.05 and 26.05 print."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backend.clusters.attached import ids
from backend.clusters.attached.commands import Commands, Finished
from backend.clusters.slurm.hostlists import hosts
from backend.clusters.slurm.jobs import JobReader, by_label, job_table
from backend.clusters.slurm.nodes import node_table, read_nodes
from backend.model.errors import CorralError
from backend.model.jobs import JobState
from backend.model.nodes import NodeState
from backend.model.nodesets import expand, fold
from backend.model.units import format_cpu_list
from tests.support.stage import make_job

JOB = {
    "JobArrayID": "7", "JobID": "7", "State": "RUNNING", "Reason": "None", "Name": "fit", "UserName": "ana",
    "UserID": "1000", "Partition": "main", "SubmitTime": "100", "StartTime": "110", "EndTime": "NONE",
    "TimeLimit": "1-02:03:00", "NumNodes": "2", "NumCPUs": "3", "NodeList": "n[1-2]", "BatchHost": "n2",
    "BatchFlag": "1", "RestartCnt": "0", "exit_code": "0", "Command": "(null)", "WorkDir": "/home/ana",
    "StdOut": "", "Sluid": "s431MBBDMC1G00", "TimeUsed": "0:05",
    "tres-alloc": "cpu=3,mem=4096M,node=2,gres/gpumem=9G",
}  # fmt: skip
NODE = {
    "PartitionName": "main", "Available": "up", "PriorityTier": "1", "NodeList": "n1",
    "StateComplete": "idle", "CPUs": "8", "Memory": "2048", "User": "Unknown", "TimeStamp": "Unknown",
    "Reason": "none",
}  # fmt: skip


def printed(table, *rows):
    """What Slurm prints for the table's --Format option."""
    columns = re.findall(r"([\w-]+):0([^,]*)", table.option)
    return "".join("".join(row[name] + mark for name, mark in columns) + "\n" for row in rows).encode()


def listing(*changes, reader=None):
    table = job_table(with_sluid=True)
    output = printed(table, *(JOB | change for change in changes))
    return by_label((reader or JobReader()).read(table, output))


def job(**fields):
    (sighting,) = listing(fields).values()
    return sighting.job


def node(**fields):
    table = node_table()
    (report,), _ = read_nodes(table, printed(table, NODE | fields))
    return report


def test_a_running_job():
    found = job()
    assert (found.state, found.nodes, found.labels) == (JobState.RUNNING, ["n2", "n1"], ("7", JOB["Sluid"]))
    assert (found.cpu_count, found.ask.mem, found.ask.time) == (3, 2 << 30, 93780)


text = st.text(
    st.characters(exclude_characters="\0", exclude_categories=["Cs"]) | st.sampled_from("|,\n~\x1b")
)


@given(text, text, text)
def test_free_text_is_one_job_with_its_fields_intact(name, directory, partition):
    found = job(Name=name, WorkDir=directory, Partition=partition, Command="one\ntwo|")
    assert (found.name, found.directory, found.queue, found.command) == (
        name,
        directory,
        partition,
        "one\ntwo|",
    )


def test_a_name_that_copies_an_earlier_calls_marks_forges_nothing():
    earlier = job_table(with_sluid=True)
    forged = f"x{earlier.end}\n" + printed(earlier, JOB | {"JobID": "8"}).decode()
    assert job(Name=forged).name == forged


@pytest.mark.parametrize("output", [b"JOBID NAME\n", b'{"jobs": []}', b"\n"])
def test_unreadable_output_is_an_error_not_an_empty_queue(output):
    with pytest.raises(CorralError, match="cannot read the output of squeue"):
        JobReader().read(job_table(with_sluid=False), output)


@pytest.mark.parametrize(
    "fields", [{"SubmitTime": "2027-01-02T10:00:00"}, {"State": '["RUNNING"]'}, {"JobArrayID": "7_[1-..."}]
)
def test_an_unreadable_field_is_an_error_that_shows_no_private_field(fields):
    with pytest.raises(CorralError) as error:
        listing(fields)
    assert "fit" not in str(error.value)


def test_cut_output_is_an_error():
    table = job_table(with_sluid=True)
    with pytest.raises(CorralError):
        JobReader().read(table, printed(table, JOB, JOB)[:-30])


def test_only_a_changed_row_is_parsed_again():
    reader = JobReader()
    first = listing({}, {"JobID": "8"}, reader=reader)
    second = listing({"TimeUsed": "0:07"}, {"JobID": "8", "State": "SUSPENDED"}, reader=reader)
    assert second["7"] is first["7"]
    assert second["8"].job.state is JobState.SUSPENDED


@pytest.mark.parametrize(
    ("word", "reason", "codes", "state", "status"),
    [
        ("COMPLETED", "None", ("0", "0:0"), JobState.TERMINATED, 0),
        ("FAILED", "NonZeroExitCode", ("768", "3:0"), JobState.TERMINATED, 3),
        ("CANCELLED", "None", ("15", "0:15"), JobState.ERROR, 143),
        ("NODE_FAIL", "None", ("0", "0:0", ""), JobState.ERROR, None),
        ("OUT_OF_MEMORY", "OutOfMemory", ("253", "0:125"), JobState.ERROR, None),
        ("PENDING", "JobHeldAdmin", ("0",), JobState.HOLD, None),
        ("PENDING", "launch failed requeued held", ("0",), JobState.HOLD, None),
        ("A_FUTURE_WORD", "None", ("0",), JobState.RUNNING, None),
    ],
)
def test_states_and_exit_codes_of_every_release(word, reason, codes, state, status):
    for code in codes:
        found = job(State=word, Reason=reason, exit_code=code, EndTime="120")
        assert (found.state, found.exit_status, found.scheduler_state) == (state, status, word)


@pytest.mark.parametrize(
    ("id", "pattern", "path"),
    [
        ("7", "/home/ana/slurm-7.out", "/home/ana/slurm-7.out"),
        ("5_2", "/home/ana/slurm-7.out", "/home/ana/slurm-5_2.out"),
        ("5_2", "slurm-%A_%a.out", "/home/ana/slurm-5_2.out"),
        ("7", "/logs/%u/%x-%4j-%N-100%%", "/logs/ana/fit-0007-n2-100%"),
        ("7", "/logs/\\%j", "/logs/%j"),
    ],
)
def test_output_paths(id, pattern, path):
    assert job(JobArrayID=id, StdOut=pattern).output == path


@pytest.mark.parametrize(
    ("word", "state", "drained", "booting"),
    [
        ("mix-", NodeState.ALIVE, False, False),
        ("mixed+planned", NodeState.ALIVE, False, False),
        ("resv", NodeState.ALIVE, False, False),
        ("idle+reserved+some_new_flag", NodeState.ALIVE, False, False),
        ("idle#", NodeState.ABSENT, False, True),
        ("idle+cloud+not_responding+powering_up", NodeState.ABSENT, False, True),
        ("allocated+drain", NodeState.ALIVE, True, False),
        ("idle+not_responding", NodeState.SUSPECTED, False, False),
        ("down+drain+not_responding", NodeState.DEAD, True, False),
    ],
)
def test_node_states_are_a_base_and_flags(word, state, drained, booting):
    found = node(StateComplete=word)
    assert (found.state, found.drained, found.booting, found.word) == (state, drained, booting, word)


def test_only_slurms_own_downs_may_be_lifted_by_healing():
    assert node(StateComplete="down+not_responding", Reason="Not responding").own_doing
    assert not node(StateComplete="down", Reason="swap fan", User="root").own_doing
    assert not node(StateComplete="down+drain", Reason="Not responding").own_doing


def test_host_lists_keep_every_name():
    names = ["c1", "c01", "c001", "r1n08", "r2n08"]
    assert list(hosts("c[1,01,001],r[1-2]n08")) == names
    assert sorted(expand(fold(names))) == sorted(names)
    assert hosts("n[08-10],r[1-2]c[9-10]") == ("n08", "n09", "n10", "r1c9", "r1c10", "r2c9", "r2c10")


def test_a_jobs_record_stays_small_and_readable_whatever_it_asks_for():
    odd = {"Name": "n" * 1024, "StdOut": "/" + "%x" * 2040, "Command": "c" * 100_000, "NumNodes": "-214748"}
    job = listing(odd)["7"].job
    assert (job.output, len(job.command), job.ask.nodes) == (None, 2000, 1)


def shared(row, asked):
    return next((part.id for part in ids.parts([make_job(1, id=row)], asked)), None)


@pytest.mark.parametrize(
    ("row", "asked", "common"),
    [
        ("70_[4-900%8]", "70", "70_[4-900%8]"),
        ("70_[4-900%8]", "70_5", "70_5"),
        ("70_[4-900%8]", "70_3", None),
        ("70_[4-900:2]", "70_[1-7]", "70_[4,6]"),
        ("70_3", "70_[1-7]", "70_3"),
        ("700_3", "70", None),
        ("7+1", "7", "7+1"),
        ("7+1", "7+0", None),
    ],
)
def test_what_an_id_hits(row, asked, common):
    assert shared(row, asked) == common


@pytest.mark.parametrize(
    ("asked", "hit"),
    [
        ("1_4 1_[3-5]", {"1_[3-5]": 3}),
        ("1_[3-6] 1_[5-7]", {"1_[3-6]": 4, "1_7": 1}),
        ("1_4 1", {"1_[1-9%2]": 9}),
        ("1_3 1_4 2_4 7", {"1_3": 1, "1_4": 1, "2_4": 1, "7": 1}),
    ],
)
def test_ids_that_overlap_hit_each_task_once(asked, hit):
    listed = listing({"JobArrayID": "1_[1-9%2]", "JobID": "1"}, {"JobArrayID": "2_4", "JobID": "2"}, {})
    rows = [row for id in asked.split() for row in ids.parts((each.job for each in listed.values()), id)]
    assert {row.id: row.array_size for row in ids.without_overlaps(rows)} == hit


task_spans = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 60), st.integers(1, 9)), min_size=1)


@given(task_spans, task_spans)
def test_two_ids_share_the_tasks_that_both_name(first, second):
    row, asked = (
        "9_[" + ",".join("{}-{}:{}".format(*span) for span in each) + "]" for each in (first, second)
    )
    named = ({task for a, b, step in each for task in range(a, b + 1, step)} for each in (first, second))
    if row != asked:
        common, both = shared(row, asked), set.intersection(*named)
        assert (common and ids.plain(common)) == ([f"9_{task_list(both)}"] if both else None)


def task_list(tasks):
    return f"[{format_cpu_list(tasks)}]" if len(tasks) > 1 else min(tasks)


def test_an_id_may_name_every_task_that_slurm_allows_but_no_more():
    ids.must_be_small(every := "9_[0-9999999]")
    assert shared("9_[5-3999999:2]", every) == "9_[5-3999999:2]"
    with pytest.raises(CorralError, match="at most 4,000,001 tasks"):
        ids.must_be_small("9_[0-4000000,0-4000000]")
    with pytest.raises(CorralError, match="at most 65,536 characters"):
        ids.must_be_small(f"9_[{'1,' * 40_000}1]")


@given(st.sets(st.integers(0, 300), min_size=1, max_size=150))
def test_a_folded_id_keeps_its_tasks(tasks):
    plain = ids.plain(f"9_[{','.join(map(str, sorted(tasks)))}%4]")
    assert [task for id in plain for task in ids.single_tasks(id)] == [f"9_{task}" for task in sorted(tasks)]
    assert all(id.count(",") < ids.SPANS_AN_ID for id in plain)


def test_a_complaint_goes_to_the_job_that_it_names():
    finished = Finished(1, b"", "Job is pending execution for job 12\n")
    assert list(finished.complaints({"1": ("1",), "12": ("12",)})) == ["12"]
    assert list(Finished(1, b"", "no controller").complaints({"1": ("1",), "12": ("12",)})) == ["1", "12"]


async def test_commands_do_not_inherit_variables_that_change_them(monkeypatch):
    for name in ("SQUEUE_FORMAT", "SCANCEL_USER", "SLURM_JWT", "SLURM_CONF"):
        monkeypatch.setenv(name, "x")
    output = await Commands(["SLURM_CONF"]).output("env")
    assert re.findall(rb"^S\w+", output, re.MULTILINE) == [b"SLURM_CONF"]
