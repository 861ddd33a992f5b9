"""The server as a service: readiness, reloads, logs, and a database that is too new."""

import os
import signal
import socket
import sys
from contextlib import contextmanager

import psycopg

from backend.server.daemon import LOG_BYTES, OLD_LOGS
from tests.support.driver import Driver
from tests.support.waiting import PATIENCE


@contextmanager
def service(corral, **options):
    """The server's process, and a function that gives what it next tells systemd."""
    address = str(corral.folder / "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address)
        systemd.settimeout(PATIENCE)
        with corral.popen("serve", environment={"NOTIFY_SOCKET": address}, **options) as server:
            yield server, lambda: systemd.recv(200).decode().split()[0]
            corral.down("--all")


def test_systemd_hears_of_readiness_reloads_and_the_stop(corral):
    corral.configure("[cluster]\ntransport = 'local'\n")
    with service(corral) as (server, told):
        assert told() == "READY=1"
        assert Driver(corral).node("local").state == "Alive"
        for text, outcome in {
            "[cluster]\njobs_per_cpu = 2\n": "was read again",  # the same transport, left unsaid
            "[database]\ndsn = 'password=s3cret'\n": "[database] changes only when the server is started",
            "[notify]\nwebhook = https://example.org/s3cret\n": "not valid TOML",
        }.items():
            corral.configure(text)
            server.send_signal(signal.SIGHUP)
            assert (told(), told()) == ("RELOADING=1", "READY=1")
            assert outcome in Driver(corral).events()[-1].message
        assert "s3cret" not in corral.log() + str(corral.events())
        corral.configure("")
        server.terminate()
        assert (told(), server.wait(PATIENCE)) == ("STOPPING=1", 0)


def test_a_fault_in_a_reload_costs_only_the_reload(corral):
    faulty = (
        "from backend.server import assembly\n"
        "assembly._NEED_A_RESTART['faulty'] = lambda config: 1 / 0\n"
        "import console.cli.__main__"
    )
    with service(corral, program=[sys.executable, "-c", faulty]) as (server, told):
        assert told() == "READY=1"
        server.send_signal(signal.SIGHUP)
        assert (told(), told()) == ("RELOADING=1", "READY=1")
        assert Driver(corral).types()[-1] == "CONFIG_REFUSED" and "ZeroDivisionError" in corral.log()


def test_a_full_log_is_rotated_and_the_oldest_goes(corral):
    corral.home.logs.mkdir()
    log = corral.home.logs / "server.log"
    older = [log.with_name(f"server.log.{age}") for age in range(1, OLD_LOGS + 1)]
    log.touch()
    os.truncate(log, LOG_BYTES)
    for path in older:
        path.write_text(path.name)
    with service(corral) as (_, told):
        assert told() == "READY=1"
        assert sorted(corral.home.logs.glob("server.log*")) == [log, *older]
        assert "is ready" in log.read_text() and older[0].stat().st_size == LOG_BYTES
        assert older[-1].read_text() == older[-2].name


async def test_the_server_leaves_a_newer_database_untouched(corral, database, dsn):
    state = "SELECT cluster::text, (SELECT count(*) FROM events), (SELECT count(*) FROM marks) FROM cluster"
    with psycopg.connect(dsn, autocommit=True) as conn:
        conn.execute("INSERT INTO migrations (number) VALUES (900)")
        before = conn.execute(state).fetchall()
        corral.configure(f"[database]\ndsn = {dsn!r}\n")
        assert "from a newer corral" in corral.cli("up", status=1).stderr
        assert conn.execute(state).fetchall() == before
