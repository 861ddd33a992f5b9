"""What real unprivileged users can and cannot do on root's server."""

import grp
import json
import os
import signal
import subprocess
from pathlib import Path

import psycopg
import pytest
from msgspec import to_builtins

from backend.api.jobs import Attach, ReadOutput, SearchOutput, Submit
from backend.api.server import ShowStatus
from backend.api.wire import frame
from backend.server.allowance import MAX_CONNECTIONS
from console.cli.lifecycle import status_of
from tests.support.corral import Corral
from tests.support.driver import Driver, launch
from tests.support.inboxes import web_server
from tests.support.users import ANA, BEN, as_user
from tests.support.waiting import wait_until

SECRET = "s3cret-value"
HOG = 4  # the account `sync`, whose spent share delays no other test
ADMIN = 3  # the account `sys`, whose own group is the admin group here


@pytest.fixture(scope="module")
def site(installed):
    config = f'[cluster]\njobs_per_cpu = 16\nadmin_group = "{grp.getgrgid(ADMIN).gr_name}"\n'
    with Corral(config, program=[installed]) as corral:
        yield corral.up()


@pytest.fixture(scope="module")
def anas(site):
    script = f"echo {SECRET}; exec sleep 1000"
    id = site.start(
        "--mem", "200M", "--time", "1h", "--", "sh", "-c", script, user=ANA, environment={"TOKEN": SECRET}
    )
    wait_until((site.work / f"corral-{id}.out").read_text)
    return id


def refused(site, user, *words):
    done = site.cli(*words, user=user, status=1)
    assert SECRET not in done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    "words",
    [
        "kill ID",
        "hold ID",
        "resume ID",
        "requeue ID",
        "signal TERM ID",
        "set ID --mem 100M",
        "logs ID",
        "exec ID -- id",
    ],
)
def test_nobody_touches_anothers_job(site, anas, words):
    assert "admin" in refused(site, BEN, *words.replace("ID", anas).split())
    assert site.job(anas)["state"] == "Running"


def first_answer(site, user, request):
    """To a request that no command would send."""
    with site.popen("relay", user=user, stdin=subprocess.PIPE, text=False) as relay:
        relay.stdin.write(frame(id=1, request=request))
        relay.stdin.flush()
        return json.loads(relay.stdout.readline())


def test_nobody_reads_searches_or_types_into_anothers_job(site, anas):
    for request in (
        ReadOutput(id=anas, follow=True),
        SearchOutput(id=anas, text=SECRET, offset=0),
        Attach(id=anas, size=(24, 80)),
    ):
        assert "admin" in first_answer(site, BEN, request)["error"]


def test_a_request_cannot_name_another_user(site):
    claim = {"uid": 0, "gid": 0, "user": "root", "admin": True}
    request = to_builtins(Submit(launch=launch("id -u; id -g", site.work))) | claim
    request |= {"launch": request["launch"] | claim, "ask": claim}
    id = site.wait(first_answer(site, BEN, request)["item"]["id"])["id"]
    assert (site.work / f"corral-{id}.out").read_text().split() == [str(BEN), str(BEN)]


HOLD_CONNECTIONS = """
import select, sys
from backend.api.client import Client
from backend.api.server import Hello
from backend.config.home import Home
from backend.model.errors import CorralError
held = [Client(Home.own()) for _ in range(int(sys.argv[1]))]
for client in held:
    client.call(Hello())
late = Client(Home.own())
hang_up = select.poll()
hang_up.register(late.socket, select.POLLHUP)
hang_up.poll()  # the server has hung up before it asks
try:
    late.call(Hello())
except CorralError as error:
    print(error, flush=True)
sys.stdin.read()
"""


def test_a_user_with_too_many_connections_is_told_and_shuts_nobody_else_out(site, installed):
    program = [installed.with_name("python"), "-c", HOLD_CONNECTIONS]
    with site.popen(MAX_CONNECTIONS, program=program, user=BEN, stdin=subprocess.PIPE) as holder:
        assert f"{MAX_CONNECTIONS} connections" in holder.stdout.readline()
        assert f"{MAX_CONNECTIONS} connections" in refused(site, BEN, "jobs")
        site.cli("jobs", user=ANA)
    wait_until(lambda: site.cli("jobs", user=BEN, status=None).returncode == 0)


HOLD_MEMORY = """
import json, select, sys
from backend.api.wire import connect, frame
from backend.config.home import Home

links = [connect(Home.own()) for _ in range(10)]
waits = b"".join(frame(id=n, request={"op": "WaitForJob", "id": sys.argv[2]}) for n in range(1, 129))
for link in links:
    try:
        link.sendall(waits if sys.argv[1] == "requests" else b" " * (7 << 20))
    except ConnectionError:
        pass
told = select.select(links, [], [])[0][0]
print(json.loads(told.makefile().readline())["error"], flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("held", ["requests", "unfinished lines"])
def test_a_user_cannot_fill_the_servers_memory_from_many_connections(site, installed, anas, held):
    program = [installed.with_name("python"), "-c", HOLD_MEMORY]
    for _ in range(2):  # what was held is given back
        with site.popen(held, anas, program=program, user=BEN, stdin=subprocess.PIPE) as holder:
            assert "at most 1,024 requests under way, of 64 MiB" in holder.stdout.readline()
            site.cli("jobs", user=ANA)
        large = {f"LARGE{number}": "x" * 100_000 for number in range(12)}
        wait_until(
            lambda large=large: (
                not site.cli("run", "--", "true", user=BEN, environment=large, status=None).returncode
            )
        )


COSTLY_REQUESTS = """
import sys
from backend.api.wire import connect, frame
from backend.config.home import Home

link = connect(Home.own())
asks = ({"op": "ListNodes", "nodes": f"n{n}x[1-100000]"} for n in range(100))
link.sendall(b"".join(frame(id=n, request=ask) for n, ask in enumerate(asks, 1)))
for line in link.makefile():
    print("answered", flush=True)
"""


def test_a_users_costly_requests_wait_while_others_are_served(site, installed):
    program = [installed.with_name("python"), "-c", COSTLY_REQUESTS]
    with site.client() as admin, site.popen(program=program, user=HOG) as hog:
        hog.stdout.readline()
        for _ in range(500):  # without a share, each would wait for one or more of the hundred
            admin.call(ShowStatus())
        hog.kill()
        assert len(hog.stdout.readlines()) < 50


MANY_QUERIES = """
import json, sys
from backend.api.wire import connect, frame
from backend.config.home import Home

link = connect(Home.own())
asks = [json.loads(sys.argv[1])] * 40 + [{"op": "ShowStatus"}]
link.sendall(b"".join(frame(id=n, request=ask) for n, ask in enumerate(asks, 1)))
for line in link.makefile():
    print(line, end="", flush=True)
"""


@pytest.mark.parametrize(
    ("ask", "table"), [({"op": "ListEvents"}, "events"), ({"op": "ListJobs", "finished": True}, "jobs")]
)
def test_a_users_slow_queries_hold_one_connection_to_the_database(installed, dsn, ask, table):
    waiting = f"""SELECT count(*) FROM pg_locks
        WHERE relation = '{table}'::regclass AND mode = 'AccessShareLock' AND NOT granted"""
    program = [installed.with_name("python"), "-c", MANY_QUERIES]
    with Corral(f"[database]\ndsn = {dsn!r}\n", program=[installed]) as site:
        site.up().cli("wait", site.run("--", "true"))
        with psycopg.connect(dsn) as obstacle:
            obstacle.execute(f"LOCK TABLE {table}")
            with site.popen(json.dumps(ask), program=program, user=BEN) as user:
                assert json.loads(user.stdout.readline())["id"] == 41
                wait_until(lambda: obstacle.execute(waiting).fetchone() != (0,))
                site.cli("jobs")
                assert obstacle.execute(waiting).fetchone() == (1,)
                user.kill()


def test_only_admins_submit_to_a_full_cluster(installed):
    small = "import backend.clusters.native.admission as a; a.MAX_UNFINISHED = 1; import console.cli.__main__"
    with (
        Corral(program=[installed]) as site,
        site.popen("serve", program=[installed.with_name("python"), "-c", small]),
    ):
        wait_until(lambda: status_of(site.home))
        site.cli("wait", ended := site.run("--", "true", user=BEN))
        site.run("--hold", "--", "true", user=ANA)
        assert "1 unfinished job" in refused(site, BEN, "run", "--", "true")
        assert "1 unfinished job" in refused(site, BEN, "requeue", ended)
        site.run("--hold", "--", "true")
        site.down("--all")


def test_a_node_set_that_leaves_no_node_does_not_mean_any(site):
    assert "leaves no node" in refused(site, ANA, "run", "--on", "local!local", "--", "true")


def test_a_filter_reaches_only_ones_own_jobs(site, anas):
    own = site.start("--", "sleep", "1000", user=BEN)
    site.cli("kill", "--where", "state:running", user=BEN)
    assert (site.job(own)["state"], site.job(anas)["state"]) == ("Error", "Running")


def test_others_see_the_overview_without_the_command(site, anas):
    for words in ("jobs", f"job {anas}", f"ps {anas}", "events", "nodes", "status"):
        assert SECRET not in site.cli("--json", *words.split(), user=BEN).stdout
    assert anas in [job["id"] for job in site.json("jobs", user=BEN)]
    assert SECRET in site.cli("job", anas, user=ANA).stdout
    assert SECRET in site.cli("logs", anas, user=ADMIN).stdout


@pytest.mark.parametrize(
    "words",
    [
        "suspend ID",
        "set ID --mem 1G",
        "set ID --time 2h",
        "set ID --cpus 2",
        "run --borrow -- true",
        "run --at +1h -- true",
        "run --at +30d --time 1h -- true",
        "run --on-limit warn -- true",
        "run --notify exec:/bin/true -- true",
        "event post CPUSET_ERROR --node local",
        "node drain local",
        "node state local Dead --kill-jobs",
        "node exec local -- id",
        "node heal local",
        "node trust local",
        "queue stop",
        "down",
    ],
)
def test_only_an_admin_may(site, anas, words):
    assert "admin" in refused(site, ANA, *words.replace("ID", anas).split())


def test_a_user_lifts_their_own_hold_but_not_an_admins(site, anas):
    id = site.run("--hold", "--", "true", user=ANA)
    site.cli("hold", id, user=ADMIN)
    site.cli("hold", id, user=ANA)
    assert "admin" in refused(site, ANA, "resume", id)
    site.cli("suspend", anas, user=ADMIN)
    assert "admin" in refused(site, ANA, "resume", anas) and "admin" in refused(site, ANA, "requeue", anas)
    site.cli("resume", anas, id)
    site.cli("resume", site.run("--hold", "--", "true", user=ANA), user=ANA)


def test_a_job_and_its_steps_run_as_their_submitter_whatever_the_environment_says(site, anas):
    id = site.run("--", "sh", "-c", "id -u; id -G", user=BEN, environment={"USER": "root", "SUDO_UID": "0"})
    site.wait(id)
    assert (site.work / f"corral-{id}.out").read_text().split() == [str(BEN), str(BEN)]
    assert site.cli("exec", anas, "--", "id", "-u").stdout.strip() == str(ANA)


def test_a_link_gives_no_more_than_the_users_own_rights(site):
    private = site.folder / "private"
    private.touch(0o600)
    private.write_text(SECRET)
    link = site.work / "link"
    subprocess.run(as_user(BEN, "ln", "-s", private, link), check=True)
    assert site.wait(site.run("--output", link, "--", "echo", "overwritten", user=BEN))["state"] == "Error"
    assert private.read_text() == SECRET

    id = site.wait(site.run("--", "true", user=BEN))["id"]
    subprocess.run(as_user(BEN, "ln", "-sf", private, site.work / f"corral-{id}.out"), check=True)
    refused(site, BEN, "logs", id)
    refused(site, None, "logs", id)


def test_a_pipe_for_output_takes_no_node_out(site):
    subprocess.run(as_user(BEN, "mkfifo", site.work / "pipe"), check=True)
    assert site.wait(site.run("--output", "pipe", "--", "true", user=BEN))["state"] == "Error"
    assert site.node("local")["state"] == "Alive"


def test_the_database_the_agent_and_the_logs_are_out_of_reach(site, installed, anas):
    sockets = [path for path in site.home.path.rglob("*") if path.is_socket() and path != site.home.socket]
    assert {"database", "agents"} <= {path.relative_to(site.home.path).parts[0] for path in sockets}
    reach = (
        "import os, socket, sys; os.chdir(sys.argv[1]); socket.socket(socket.AF_UNIX).connect(sys.argv[2])"
    )
    for path in sockets:
        command = as_user(BEN, installed.with_name("python"), "-c", reach, path.parent, path.name)
        assert "PermissionError" in subprocess.run(command, capture_output=True, text=True).stderr, path
    readable = subprocess.run(as_user(BEN, "grep", "-rls", SECRET, site.home.path), capture_output=True)
    assert readable.stdout == b""
    refused(site, BEN, "backup", site.work / "stolen")


def test_a_jobs_environment_is_in_no_log_and_no_process_list(site, anas):
    id = site.start("--", "sleep", "1000", user=ANA, environment={"TOKEN": "other-secret"})
    assert "other-secret" not in site.log() + site.cli("events").stdout + site.cli("--json", "job", id).stdout
    listing = subprocess.run(as_user(BEN, "ps", "axeww"), capture_output=True, text=True, check=True).stdout
    assert "sleep 1000" in listing and "other-secret" not in listing


def test_a_user_cannot_leave_their_jobs_cgroup_or_raise_its_limit(site, anas):
    (pid,) = Driver(site).pids(anas)
    if site.node("local")["containment"] == "processes":
        pytest.skip("needs cgroups")
    lines = (line.split(":", 2) for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    folders = [Path("/sys/fs/cgroup", names, path[1:]) for _, names, path in lines if "corral-" in path]
    above = [folder.parents[depth] for folder in folders for depth in range(4)]
    # Anyone may register for notifications.
    search = ["find", *folders, *above, "-maxdepth", "1", "-writable", "!", "-name", "cgroup.event_control"]
    assert folders and subprocess.run(as_user(ANA, *search), capture_output=True).stdout == b""


def test_taking_the_admin_group_away_takes_effect_on_reload(site, anas):
    before = site.home.config_file.read_text()
    with site.popen("events", "-f", user=ADMIN) as follower:
        follower.stdout.readline()
        site.configure(before.replace("admin_group", "# admin_group"))
        os.kill(site.json("status")["server_pid"], signal.SIGHUP)
        follower.communicate(timeout=45)
    assert "admin" in refused(site, ADMIN, "suspend", anas)


def test_the_sites_secrets_are_in_no_log_event_or_process_list(installed, dsn):
    with web_server() as web:
        web.status = 500
        config = f"[database]\ndsn = {f'{dsn} password={SECRET}'!r}\n"
        config += f"[notify]\nwebhook = '{web.url}/{SECRET}'\ngather = '0.1s'\n"
        with Corral(config, program=[installed]) as site:
            site.up().cli("node", "state", "local", "Suspected")
            wait_until(lambda: "NOTIFICATION_FAILED" in Driver(site).types())
            commands = ("events", "status", "doctor", "config check", "--json config check")
            said = [site.cli(*words.split(), status=None) for words in commands]
            assert SECRET not in site.log() + "".join(done.stdout + done.stderr for done in said)
            server = site.json("status")["server_pid"]
            listing = subprocess.check_output(["ps", "eww", "--pid", str(server), "--ppid", str(server)])
            assert b"serve" in listing and SECRET.encode() not in listing
