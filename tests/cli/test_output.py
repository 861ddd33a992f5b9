"""Tables, JSON, CSV and other people's bytes."""

import csv
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from backend.api.jobs import JobRow, Process, TaskOutput
from backend.model.jobs import JobState
from console.cli.machine import as_data, csv_cell
from console.cli.relaying import Sink, TaskPrinter
from console.cli.table import Column, gathered, render, show_pages
from console.processes import as_tree


def test_columns_line_up_with_wide_and_combining_characters():
    names = ["plain", "計算ジョブ", "cafe\u0301", "a\nb\x1b[2J"]
    lines = render([Column("NAME", names), Column("N", ["1", "22", "3", "4"], right=True)], room=None)
    assert len(lines) == 5
    assert len({cell_len(line) for line in lines}) == 1
    assert r"a\nb\x1b[2J" in lines[-1]


@given(st.lists(st.text("ab計 é\n", max_size=60), min_size=1, max_size=5), st.integers(30, 120))
def test_a_table_fits_the_terminal_and_keeps_its_ids(texts, room):
    ids = [str(10**7 + place) for place in range(len(texts))]
    table = [
        Column("ID", ids),
        Column("NAME", texts, least=8),
        Column("QUEUE", texts, spare=True),
        Column("REASON", texts, least=30),
    ]
    header, *rows = render(table, room)
    assert max(map(cell_len, [header, *rows])) <= room
    assert [row.split()[0] for row in rows] == ids


def test_a_long_id_widens_no_other_row_and_is_whole_in_a_pipe():
    long = f"7_[{'1,' * 9999}1]"

    def lines(room):
        return render([Column("ID", [long, "8"], right=True, most=9), Column("N", ["a", "b"])], room)[1:]

    assert lines(room=None) == [f"{long}  a", "        8  b"]
    assert lines(room=80) == ["7_[1,1,1…  a", "        8  b"]


def test_a_long_list_is_printed_in_batches_under_one_header(capsys):
    batches = list(gathered([str(row)] * 1000 for row in range(45, 0, -1)))
    assert show_pages([Column("A", batch), Column("B", batch)] for batch in batches) == 45_000
    lines = capsys.readouterr().out.splitlines()
    assert (len(batches), len(lines), lines[0], lines[-1]) == (3, 45_001, "A   B", "1   1")


def test_json_has_every_field_with_null_for_unknown_and_iso_times():
    row = JobRow(key=1, id="1", name="n", user="u", queue="q", state=JobState.HOLD, reason="", submitted=0.0)
    data = as_data(row)
    for name in (
        "exit_status",
        "cpu",
        "cpu_seconds",
        "mem",
        "mem_peak",
        "mem_limit",
        "run_seconds",
        "started",
    ):
        assert data[name] is None
    assert re.fullmatch(r"19\d\d-\d\d-\d\dT\d\d:\d\d:00\.000[+-]\d\d:\d\d", data["submitted"])


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1"])
def test_a_csv_cell_is_never_a_formula(text):
    file = io.StringIO()
    csv.writer(file).writerow([csv_cell(text), csv_cell(-1.5)])
    (cell, number), *_ = csv.reader(io.StringIO(file.getvalue()))
    assert cell[0] in "'\\"
    assert number == "-1.5"


class Screen(io.StringIO):
    def isatty(self):
        return True


def on_a_terminal(*chunks):
    sink = Sink(screen := Screen())
    for chunk in chunks:
        sink.write(chunk)
    sink.write(b"", last=True)
    return screen.getvalue()


def test_a_terminal_gets_text_with_progress_collapsed():
    assert on_a_terminal(b"ok \xe2\x96 x\n10%\r50%\x1b[2J") == "ok \ufffd x\n\r\x1b[K50%\\x1b[2J"
    assert on_a_terminal(b"\x1b[3", b"1mred\x1b[0m \xe2\x96", b"\x88\r", b"\n\tnext\r\n") == "red █\n\tnext\n"


@given(st.lists(st.binary(max_size=6) | st.sampled_from([b"\x1b[", b"\x1b]0;", b"m", b"\xc2\x9b", b"\r"])))
def test_no_bytes_send_a_control_code_to_a_terminal(chunks):
    assert re.sub(r"\r\x1b\[K|[\n\t]", "", on_a_terminal(*chunks)).isprintable()


def test_tasks_do_not_write_into_each_others_lines(capfdbinary):
    printer = TaskPrinter(whole_lines=True, label=True)
    printer.write(TaskOutput(node="a", task=0, stdout=b"one "))
    printer.write(TaskOutput(node="b", task=0, stdout=b"two\nthr", stderr=b"oops\n"))
    printer.write(TaskOutput(node="a", task=0, stdout=b"more\n", exit_status=0))
    printer.write(TaskOutput(node="b", task=0, stdout=b"ee", exit_status=0))
    assert capfdbinary.readouterr() == (b"b.0: two\na.0: one more\nb.0: three\n", b"b.0: oops\n")


def test_processes_form_a_tree_on_each_node():
    links = [("n10", 5, 1), ("n2", 9, 5), ("n2", 3, 9), ("n2", 5, 1), ("n2", 7, 5)]
    processes = [Process(node=n, pid=p, ppid=pp, name="", state="S", cpu=None, rss=0) for n, p, pp in links]
    tree = [(depth, process.node, process.pid) for process, depth, _ in as_tree(processes)]
    assert tree == [(0, "n2", 5), (1, "n2", 7), (1, "n2", 9), (2, "n2", 3), (0, "n10", 5)]
