"""Text, logs and charts, whatever they are given."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from backend.api.jobs import Process
from console import words
from console.spans import fit, length, sparkline, wrap
from console.widgets.chart import AXIS_WIDTH, Chart, draw_chart, peaks
from console.widgets.job_details import process_tree
from console.widgets.log_text import shown_text
from tests.console.fixed import FixedServer
from tests.support.console import open_console


def text_of(line):
    return "".join(text for text, _ in line)


def plot(values, width=50, height=9, **options):
    lines = draw_chart(Chart("cores", 1_700_000_000, 1, [(values, "cpu")], **options), width, height)
    return [text_of(line) for line in lines]


def dotted(rows):
    """The (row, column) of each cell that holds a piece of a curve."""
    return {(y, x - AXIS_WIDTH) for y, row in enumerate(rows) for x, c in enumerate(row) if "⠀" < c <= "⣿"}


@given(
    st.lists(st.text(st.one_of(st.characters(), st.sampled_from("模\x1b\n\t[é\u0301")))), st.integers(0, 40)
)
def test_a_fitted_line_has_its_width_and_no_control_codes(texts, width):
    line = fit(tuple((text, "") for text in texts), width)
    assert length(line) == width
    assert text_of(line).isprintable()


@given(st.text("ab 模"), st.integers(2, 12))
def test_wrapping_loses_nothing_but_spaces(text, width):
    lines = wrap(text, width)
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")
    assert all(cell_len(line) <= width for line in lines)


@pytest.mark.parametrize(
    ("raw", "shown"),
    [
        (b"ok \xe2\x96 x\r50%\x1b[2J", "50%\ufffd x"),
        (b" 10%\r 50%\r100%\r", "100%"),
        (b"\x1b[1;31mred\x1b[0m\tnext", "red     next"),
        (b"\x1b]0;a title\x07text\x1b(B", "text"),
        (b"a long first try\r\x1b[Kshort", "short"),
    ],
)
def test_output_is_shown_as_a_terminal_would_leave_it(raw, shown):
    assert shown_text(raw) == shown


def test_a_missing_sample_is_a_gap_not_a_zero():
    assert sparkline([0, None, 1], 1, 4) == " ▁ █"
    columns = {x for _, x in dotted(plot([1.0] * 30 + [None] * 20 + [1.0] * 30))}
    assert columns == set(range(15)) | set(range(25, 40))


def test_flat_and_tiny_data_make_a_chart():
    assert dotted(plot([0.0] * 80)) == {(7, x) for x in range(40)}
    assert {x for _, x in dotted(plot([None] * 79 + [0.5]))} == {39}
    assert dotted(plot([0.5]))
    assert not dotted(plot([None] * 80))


def test_squeezing_keeps_a_single_peak():
    values = [0.1] * 5000
    values[2501] = 2.0
    assert peaks(values, 80).count(2.0) == 1
    assert {x for y, x in dotted(plot(values)) if y == 0} == {20}


def test_the_limit_and_suspended_spans_are_marked_where_they_are():
    rows = plot([4.0] * 20 + [0.0] * 40 + [1.0] * 20, limit=4, pauses=[(1_700_000_020, 1_700_000_059)])
    assert rows[0].startswith("     4.00┤") and "limit" in rows[0]
    assert (0, 0) in dotted(rows)
    assert "suspended" in rows[4][AXIS_WIDTH + 10 : AXIS_WIDTH + 30]
    assert rows[-1][AXIS_WIDTH + 29 : AXIS_WIDTH + 31] == "═─"
    assert "┬22:14:00" in rows[-1]


def test_a_curve_never_leaves_half_a_word():
    rows = plot([0.0] * 44 + [1.8] * 36, limit=4, pauses=[(1_700_000_020, 1_700_000_059)])
    assert "‖" in rows[4] and "sus" not in rows[4]


@settings(max_examples=150)
@given(
    st.lists(st.one_of(st.none(), st.floats(), st.floats(0, 10)), max_size=40),
    st.one_of(st.none(), st.floats(0, 1e15)),
    st.integers(0, 60),
    st.integers(0, 12),
)
def test_no_series_breaks_a_chart(values, limit, width, height):
    rows = plot(values, width, height, limit=limit, moment=1_700_000_003, pauses=[(0, None)])
    assert all(len(row) == width for row in rows)
    assert len(rows) == (height if values and width >= AXIS_WIDTH + 2 else 0)


def test_the_process_tree_nests_children_on_each_node():
    found = [("n1", 1, 0), ("n1", 2, 1), ("n1", 3, 2), ("n1", 4, 1), ("n2", 2, 1), ("n10", 5, 1)]
    processes = [
        Process(node=n, pid=pid, ppid=ppid, name="", state="S", cpu=0, rss=0) for n, pid, ppid in found
    ]
    tree = [f"{branch.node} {branch.twigs}{branch.pid}" for branch in process_tree(processes)]
    assert tree == ["n1 1", "n1 ├ 2", "n1 │ └ 3", "n1 └ 4", "n2 2", "n10 5"]


def test_unknown_values_are_dashes_and_states_have_signs_of_their_own():
    assert {
        word(None) for word in (words.size, words.cores, words.duration, words.percent, words.moment)
    } == {"-"}
    assert [words.cores(value) for value in (0, 9.999, 128)] == ["0.00", "10.0", "128"]
    assert words.exit_status(137) == "137 (SIGKILL)"
    assert words.quantity(math.pow(2, 20), "bytes/s") == "1 MiB/s"
    for signs in (words.JOB_SIGNS, words.NODE_SIGNS):
        assert len(set(signs.values())) == len(type(next(iter(signs))))


async def test_a_frame_does_not_hold_back_the_next_one():
    """Fails if Textual no longer reads the period that `screens/view.py` sets."""
    async with open_console(FixedServer().connect) as console:
        assert console.app.screen._update_timer._interval == 0.001
