"""Output through a real server and agent."""

import os
from contextlib import closing

import pytest

from backend.api.jobs import ReadOutput, SearchOutput
from backend.model.errors import CorralError, UsageError
from backend.server.output import PIECE
from tests.support.users import ANA, BEN


@pytest.fixture
def client(cluster):
    with cluster.client() as client:
        yield client


def finished(cluster, script, *options):
    id = cluster.run(*options, "--", "sh", "-c", script)
    cluster.wait(id)
    return id


def read(client, id, **fields):
    return b"".join(piece.data for piece in client.stream(ReadOutput(id=id, **fields)))


def test_bad_utf8_and_control_codes_arrive_as_they_were_written(cluster, client):
    id = finished(cluster, r"printf 'ok \342\226 x\r50%%\033[2J'")
    assert read(client, id) == read(client, id, follow=True) == b"ok \xe2\x96 x\r50%\x1b[2J"
    assert read(client, id, offset=-7, length=3) == b"50%"


def test_long_output_comes_in_pieces(cluster, client):
    id = finished(cluster, "seq 200000")
    pieces = list(client.stream(ReadOutput(id=id)))
    assert b"".join(piece.data for piece in pieces) == (cluster.work / f"corral-{id}.out").read_bytes()
    assert max(len(piece.data) for piece in pieces) == PIECE


def test_a_2_gib_log_opens_at_its_tail_and_is_searched(cluster, client):
    id = finished(cluster, "true")
    assert [piece.size for piece in client.stream(ReadOutput(id=id))] == [0]
    with (cluster.work / f"corral-{id}.out").open("wb") as log:
        for offset, text in (((2 << 30) - (200 << 20), b"\nan Error\n"), (2 << 30, b"\nthe end\n")):
            log.seek(offset)
            log.write(text)
    (tail,) = client.stream(ReadOutput(id=id, offset=-8))
    assert (tail.data, tail.size) == (b"the end\n", (2 << 30) + 9)
    match = client.call(SearchOutput(id=id, text="error", offset=tail.size, backwards=True))
    assert read(client, id, offset=match.offset, length=8) == b"an Error"
    assert client.call(SearchOutput(id=id, text="error", offset=match.offset + 1)).offset is None
    with pytest.raises(UsageError):
        client.call(SearchOutput(id=id, text="", offset=0))


def test_following_waits_for_the_start_survives_truncation_and_ends_with_the_job(cluster, client):
    script = "echo a long first line; until [ -e go ]; do sleep 0.05; done; echo last >> followed"
    id = cluster.run("--hold", "--output", "followed", "--", "sh", "-c", script)
    with pytest.raises(CorralError, match="has not started"):
        read(client, id)
    with (
        cluster.popen("logs", "-f", id) as command,
        closing(client.stream(ReadOutput(id=id, follow=True))) as pieces,
    ):
        cluster.cli("resume", id)
        assert next(piece for piece in pieces if piece.data).data == b"a long first line\n"
        assert command.stdout.readline() == "a long first line\n"
        os.truncate(cluster.work / "followed", 0)
        assert next(pieces).offset == 0
        (cluster.work / "go").touch()
        assert b"".join(piece.data for piece in pieces) == b"last\n"
        assert (command.stdout.read(), command.wait()) == ("last\n", 0)


def test_a_job_without_output_says_why(cluster, client):
    id = cluster.run("--hold", "--", "true")
    cluster.cli("kill", id)
    with pytest.raises(CorralError, match="never started"):
        read(client, id, follow=True)
    id = finished(cluster, "rm gone", "--output", "gone")
    with pytest.raises(CorralError, match="gone, is not on local"):
        read(client, id)
    os.mkfifo(cluster.work / "gone")
    with pytest.raises(CorralError, match="not a regular file"):
        read(client, id)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_only_the_owner_or_an_admin_reads_and_only_with_the_owners_rights(cluster, client, installed):
    ana, ben = ({"user": user, "program": [installed]} for user in (ANA, BEN))
    id = cluster.run("--", "echo", "private", **ana)
    cluster.wait(id)
    assert cluster.cli("logs", id, **ana).stdout == cluster.cli("logs", id).stdout == "private\n"
    assert "only they or an admin" in cluster.cli("logs", id, status=1, **ben).stderr
    assert "private" not in cluster.cli("--json", "job", id, **ben).stdout

    secret, output = cluster.work / "secret", cluster.work / f"corral-{id}.out"
    secret.write_text("for root and its group")
    secret.chmod(0o640)
    output.unlink()
    output.symlink_to(secret)
    os.lchown(output, ANA, ANA)
    for who in (ana, {}):
        assert "Permission denied" in cluster.cli("logs", id, status=1, **who).stderr
    with pytest.raises(CorralError, match="Permission denied"):
        client.call(SearchOutput(id=id, text="root", offset=0))
