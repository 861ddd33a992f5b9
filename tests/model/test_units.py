from contextlib import suppress
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backend.model.errors import UsageError
from backend.model.text import printable
from backend.model.units import (
    format_cpu_list,
    format_duration,
    format_size,
    parse_cpu_list,
    parse_duration,
    parse_size,
    parse_when,
)


@pytest.mark.parametrize(
    "text", ["4G", "4g", "4GiB", "4GB", "4Gi", " 4 gib\r\n", "4096m", "4.0G", "4294967296B"]
)
def test_a_size_as_people_type_it(text):
    assert parse_size(text) == 4 << 30


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("2H", 7200),
        ("1h30m", 5400),
        ("1 h 30 min", 5400),
        ("1:30:00", 5400),
        ("2-00:00:00", 172800),
    ],
)
def test_a_duration_as_people_type_it(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("parse", "text", "advice"),
    [
        (parse_size, "4000", "4000M"),
        (parse_size, "1,5G", "1.5GiB"),
        (parse_size, "-1G", "not a size"),
        (parse_size, "99999999P", "largest"),
        (parse_duration, "30", "30m"),
        (parse_duration, "1:30", "1h30m or 1m30s"),
        (parse_duration, "1h30", "not a duration"),
        (parse_duration, "1:75:00", "not a duration"),
        (parse_when, "25:00", "not a time"),
        (parse_when, "01/02/2030", "not a time"),
        (parse_cpu_list, "3-1", "0-3,8"),
        (parse_cpu_list, "0-99999999", "0-3,8"),
    ],
)
def test_an_unclear_value_is_refused_with_the_forms_to_use(parse, text, advice):
    with pytest.raises(UsageError, match=advice):
        parse(text)


def test_a_moment():
    noon = datetime(2030, 1, 31, 12).timestamp()
    assert parse_when("+10m", noon) == noon + 600
    assert parse_when("22:00", noon) == noon + 10 * 3600
    assert parse_when("11:00", noon) == datetime(2030, 2, 1, 11).timestamp()
    assert parse_when("2030-01-31t12:00z", noon) == datetime(2030, 1, 31, 12, tzinfo=UTC).timestamp()


@given(st.integers(1, 1 << 59))
def test_a_shown_size_reads_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)


@given(st.integers(1, 10**8))
def test_a_shown_duration_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.05)


@given(st.sets(st.integers(0, 300), min_size=1))
def test_a_cpu_list_reads_back(cpus):
    assert parse_cpu_list(format_cpu_list(cpus)) == tuple(sorted(cpus))


@given(st.text("0123456789.:-+, gGhmsdTZ\0٣", max_size=24) | st.text(max_size=80))
def test_any_text_is_read_or_refused(text):
    for parse in (parse_size, parse_duration):
        with suppress(UsageError):
            assert parse(text) >= 0
    with suppress(UsageError):
        assert isinstance(parse_when(text), float)
    with suppress(UsageError):
        assert parse_cpu_list(text)


@given(st.text())
def test_printable_text_has_no_control_codes(text):
    assert printable(text).isprintable()
