"""Whatever they are given, the parsers give a value or their own error.

Units, node sets, filters, frames and sample blocks are fuzzed beside their other tests.
"""

import math
import os
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from psycopg.conninfo import conninfo_to_dict

from backend.agent.procfs import parse_stat
from backend.agent.sensors import SensorFault, parse_line
from backend.clusters.detect import read_oar_conf
from backend.clusters.oar.rows import cpus_of
from backend.config.load import load
from backend.config.resolved import hide_secrets, resolved
from backend.fleet.known_hosts import KnownHosts
from backend.fleet.ssh_config import find_route
from backend.model.addresses import parse_address
from backend.model.errors import CorralError, UsageError
from backend.store.database import checked_dsn
from tests.attached.test_slurm_output import JOB, NODE, listing, node
from tests.support.corral import ROOT

thorough = settings(max_examples=400)
SAMPLES = [path.read_text() for path in sorted((ROOT / "config").rglob("*.toml"))]


def made_of(*pieces, most=8):
    """Text near a grammar: its own pieces in any order, and now and then any character."""
    piece = st.sampled_from(pieces)
    return st.lists(piece | piece.map(str.upper) | st.characters(codec="utf-8"), max_size=most).map("".join)


@st.composite
def spliced(draw, originals, insertions):
    text = draw(originals)
    at = draw(st.integers(0, len(text)))
    return text[:at] + draw(insertions) + text[at + draw(st.integers(0, 12)) :]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "file"


@thorough
@given(spliced(st.sampled_from(SAMPLES), made_of(*"[]\"'=#.,\n\r\\0-", '"""', "\\u0000", "1e999", most=3)))
def test_a_damaged_configuration(file, text):
    file.write_text(text)
    try:
        assert tomllib.loads(resolved(load(file)))["cluster"]["kind"]
    except CorralError as error:
        assert str(error).startswith(f"{file}: ")


@thorough
@given(
    made_of(*"@:/?&=% '\"\\#", "%40"), st.sampled_from(["postgresql://ana:{}@db/x", "password='{}' host=db"])
)
def test_a_password_in_a_dsn_is_in_no_complaint_and_is_hidden_where_it_works(noise, form):
    dsn = form.format(f"s3c{noise}r3t")
    try:
        password = str(conninfo_to_dict(checked_dsn(dsn)).get("password"))
    except CorralError as error:
        assert "s3c" not in str(error) and "r3t" not in str(error)
    else:
        assert not [part for part in ("s3c", "r3t") if part in password and part in hide_secrets(dsn)]


@thorough
@given(made_of(*"@:/[]. \n", "mail:", "mailto:", "exec:", "http://", "ana", "example.org", "99999"))
def test_a_notification_address(text):
    with suppress(UsageError):
        address = parse_address(text)
        assert address.target.isprintable() and parse_address(str(address)) == address


@thorough
@given(
    st.sampled_from(["generic ", "card0 ", "x"]),
    made_of(*" =.", " type=", " value=", " subtype=", " subvalue=", " t=", "1", "nan", "1e99", "job_id"),
)
def test_a_sensors_line(table, rest):
    with suppress(SensorFault):
        for name, value in parse_line(table + rest).items():
            assert name.isprintable() and math.isfinite(value)


@given(made_of(*"() \n", ") S 1 ", " (").map(str.encode) | st.binary(max_size=15))
def test_a_process_name(name):
    rest = Path("/proc/self/stat").read_bytes().rpartition(b") ")[2]
    process = parse_stat(b"7 (" + name + b") " + rest)
    assert (process.pid, process.name, process.ppid) == (7, name.decode(errors="replace"), os.getppid())


SLURM_VALUES = made_of(*"017-:,[]()_+%=/.n", "N/A", "mem=", "M", "inf", "%j", "%9a", "²", most=6).filter(
    lambda text: "\0" not in text
)


@settings(max_examples=1000)
@given(st.dictionaries(st.sampled_from(sorted(JOB)), SLURM_VALUES, min_size=1, max_size=2))
def test_a_row_of_squeue(fields):
    try:
        assert len(listing(fields)) == 1
    except CorralError as error:
        assert "cannot read the output of squeue" in str(error)


@thorough
@given(st.sampled_from(sorted(NODE.keys() - {"NodeList"})), SLURM_VALUES)
def test_a_row_of_sinfo(field, value):
    try:
        assert node(**{field: value}).name == "n1"
    except CorralError as error:
        assert "cannot read the output of sinfo" in str(error)


@given(made_of(*"09-+, ²٣"))
def test_an_oar_cpuset(text):
    assert all(0 <= cpu < 100_000 for cpu in cpus_of(text))


@given(made_of(*"='\"# \n", "DB_TYPE").map(str.encode) | st.binary())
def test_a_damaged_line_of_oar_conf_spoils_no_other(file, noise):
    file.write_bytes(noise + b'\nDB_TYPE="Pg" # the last counts\n')
    assert read_oar_conf(str(file))["DB_TYPE"] == "Pg"


@thorough
@given(
    made_of(*"| \n,*![]:=/", "|1|", "@revoked ", "@cert-authority ", "n1", "ssh-ed25519 ", "AAAA", most=10)
)
def test_a_damaged_known_hosts_file_trusts_nothing(file, text):
    file.write_text(text)
    found = KnownHosts(file.with_name("absent")).find([file], "n1", 22)
    assert found.keys == found.authorities == []


@given(made_of(*' \t\n=*?"#', "Host ", "n2", "\nPort ", "\nUser ", "7"))
def test_a_damaged_end_of_a_long_ssh_config_changes_no_earlier_block(file, text):
    blocks = "".join(f"Host n{n}\n Port {2000 + n}\n" for n in range(1, 100))
    path = file.with_name(f"ssh-{hash(text)}")  # a file is read again only if its time or size differs
    path.write_text(f"{blocks}Host *\n{text}")
    with suppress(ValueError):
        assert find_route(str(path), "n1").address == ("n1", 2001)
