import pytest
from msgspec.structs import replace

from backend.model.jobs import Ask, Job, JobState, Share
from backend.server import flags
from backend.server.series import GAP

MIB = 1 << 20
JOB = Job(
    key=1,
    id="1",
    name="fit",
    user="ana",
    uid=1,
    queue="default",
    state=JobState.RUNNING,
    reason="",
    submitted=0,
    started=1000,
    ask=Ask(nodes=2, cpus=4, mem=1000 * MIB),
    shares=(Share("n1", (0, 1, 2, 3)), Share("n2", (0, 1, 2, 3))),
)


@pytest.mark.parametrize(
    ("n1", "n2", "expected"),
    [
        ([4] * 60, [3.5] * 60, ()),
        ([0.01] * 60, [0] * 60, ("idle", "underused")),
        ([1] * 60, [1] * 60, ("underused",)),
        ([4] * 60, [1] * 60, ("unbalanced",)),
        ([3] * 60, [0] * 60, ("underused", "unbalanced")),
        ([0] * 10, [0] * 10, ()),
        ([4] * 60, [GAP] * 60, ()),
        ([4] * 60, [GAP] * 29 + [2.5] * 31, ()),
    ],
)
def test_cpu_flags(n1, n2, expected):
    assert flags.cpu_flags(JOB, {"n1": n1, "n2": n2}) == expected


def test_a_pause_is_not_idleness():
    assert flags.running_since(replace(JOB, state=JobState.SUSPENDED, pauses=((1020, None),))) is None
    assert flags.running_since(replace(JOB, pauses=((1020, 1120),))) == 1120


def test_memory_flags():
    assert [flags.memory_flags(JOB, size * MIB) for size in (899, 900, 1001)] == [
        (),
        ("near-limit",),
        ("at-limit",),
    ]
    paused = replace(JOB, state=JobState.SUSPENDED, ask=replace(JOB.ask, on_limit="suspend"))
    assert flags.memory_flags(paused, 990 * MIB) == ("at-limit",)
    assert flags.memory_flags(replace(JOB, ask=Ask()), 1 << 50) == ()


def forecast(sizes, job=JOB, now=1060):
    return flags.forecast(job, [[MIB] * 60, [size * MIB for size in sizes]], now)


def test_steady_growth_is_forecast_for_the_first_node_to_fill():
    assert forecast([402 + 2 * second for second in range(60)]) == "reaches its memory limit in about 4 min"
    assert forecast([GAP] * 40 + [600 + 10 * second for second in range(20)]).endswith("about 20 s")
    assert forecast([400 + 4 * second - 30 * (second % 5 == 4) for second in range(60)])


@pytest.mark.parametrize(
    "sizes",
    [
        [500] * 60,
        [100] * 30 + [800] * 30,
        [min(20 * second, 700) for second in range(60)],
        [500 + 30 * (second % 10) for second in range(60)],
        [500 + second / 100 for second in range(60)],
        [10 * second for second in range(50)] + [5] * 10,
        [100, 300, 500],
        [],
    ],
    ids=["flat", "step", "ramp that ended", "sawtooth", "hours away", "freed", "too young", "nothing"],
)
def test_no_forecast(sizes):
    assert forecast(sizes) is None


def test_no_forecast_past_the_walltime_which_stops_during_a_pause():
    growing = [402 + 2 * second for second in range(60)]
    job = replace(JOB, ask=replace(JOB.ask, time=400))
    assert forecast(growing, job, now=1300) is None
    assert forecast(growing, replace(job, pauses=((1010, 1210),)), now=1300)
