"""The journal of samples that have not been reported yet."""

import resource
from contextlib import contextmanager

import pytest

from backend.agent.minutes import Minutes


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def sample(minutes, seconds):
    for second in seconds:
        minutes.add((second, {"1": (0.5, 1 << 20, 0, 0, 0.0)}, [], ""), {})


def recovered(folder):
    return [record[0] for minute in Minutes(str(folder)).open() for record in minute.records]


@pytest.mark.parametrize("room", [0, 5])
def test_the_next_agent_finds_what_was_sampled_while_there_was_no_room(tmp_path, room):
    minutes = Minutes(str(tmp_path))
    sample(minutes, range(50, 55))
    with files_limited_to((tmp_path / "0").stat().st_size + room):
        sample(minutes, range(55, 70))
    sample(minutes, [70])
    assert recovered(tmp_path) == list(range(50, 71))


def test_an_entry_that_was_cut_short_spoils_no_other(tmp_path):
    minutes = Minutes(str(tmp_path))
    sample(minutes, range(3))
    with files_limited_to((tmp_path / "0").stat().st_size + 5):
        sample(minutes, [3])
    sample(Minutes(str(tmp_path)), [4])
    assert recovered(tmp_path) == [0, 1, 2, 4]
