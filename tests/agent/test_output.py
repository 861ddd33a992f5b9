import base64
import os
import signal
import tempfile
import types
from pathlib import Path

import pytest

from backend.agent import output, output_reader
from backend.agent.output_reader import BLOCK
from backend.agent.runtime import Refusal
from tests.support.agent import LocalAgent, Refused

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
USER = 61234 if os.geteuid() == 0 else os.geteuid()


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with LocalAgent(tmp_path_factory.mktemp("agent")) as agent:
        yield agent


@pytest.fixture
def log():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder, "job.out")


def ask(agent, action, path, **args):
    return agent.call("output", action=action, uid=USER, gid=None, path=str(path), **args)


def read(agent, path, offset=0, length=100):
    return base64.b64decode(ask(agent, "read", path, offset=offset, length=length)["data"])


def search(path, text, offset, backwards=False):
    step, resumed = {"resume": offset}, False
    while "resume" in step:
        step = output_reader.answer(
            "search", str(path), text=text, offset=step["resume"], backwards=backwards, resumed=resumed
        )
        resumed = True
    assert "size" in step
    return step.get("line")


def test_bytes_come_as_they_are(agent, log):
    log.write_bytes(b"ok \xe2\x96 x\r50%\x1b[2J")
    assert read(agent, log) == log.read_bytes()
    assert read(agent, log, -4) == b"\x1b[2J"
    assert read(agent, log, -1000, 2) == b"ok"
    assert read(agent, log, 1 << 70) == b""
    assert ask(agent, "read", log.with_name("other"), offset=0, length=1) == {"missing": True}


def test_a_2_gib_log_is_read_and_searched_in_bounded_steps(agent, log):
    with log.open("wb") as file:
        file.seek(2 << 30)
        file.write(b"\nthe end\n")
    assert read(agent, log, -8) == b"the end\n"
    assert len(read(agent, log, 0, 1 << 40)) == BLOCK
    step = ask(agent, "search", log, text="END", offset=0, backwards=False, resumed=False)
    assert 0 < step["resume"] < 2 << 30
    step = ask(agent, "search", log, text="END", offset=1 << 40, backwards=True, resumed=False)
    assert step["line"] == (2 << 30) + 1


def test_only_regular_files_are_opened(agent, log):
    os.mkfifo(log)
    log.with_name("zero").symlink_to("/dev/zero")
    for path in (log, log.with_name("zero"), log.parent):
        with pytest.raises(Refused, match="not a regular file"):
            read(agent, path)


@as_root
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_gives_no_more_than_the_users_rights(agent, log, link):
    secret = log.with_name("secret")
    secret.write_text("for root and its group")
    secret.chmod(0o640)
    link(secret, log)
    with pytest.raises(Refused, match="Permission denied"):
        read(agent, log)
    with pytest.raises(Refused, match="Permission denied"):
        ask(agent, "search", log, text="root", offset=0, backwards=False, resumed=False)
    os.chown(secret, USER, -1)
    assert read(agent, log) == b"for root and its group"


def test_a_reader_that_hangs_is_replaced_and_an_idle_one_ends(log, monkeypatch):
    """A stopped reader stands for one on a stuck mount."""
    log.write_text("text")
    loop = types.SimpleNamespace(call_later=lambda *args: None, in_thread=None)
    outputs = output.Outputs(types.SimpleNamespace(loop=loop, handle=lambda *args: None))

    def size():
        return outputs._serve(None, USER, None, str(log), action="read", offset=0, length=0)["size"]

    assert size() == 4
    hung = outputs._readers[USER, None].process
    hung.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch, pytest.raises(Refusal, match="file system stuck"):
        patch.setattr(output, "PATIENCE", 0.1)
        size()
    assert hung.wait(30) == -signal.SIGKILL
    assert size() == 4
    idle = outputs._readers[USER, None].process
    monkeypatch.setattr(output, "IDLE_SECONDS", 0)
    outputs._sweep()
    assert idle.wait(30) == -signal.SIGKILL


def test_search_steps_from_line_to_line_both_ways(log):
    log.write_bytes("Error one, error\nfine\n\xc9CHEC a.c\nlast error".encode() + b"\xff")
    assert [search(log, "ERROR", offset) for offset in (0, 1, 17, 33, 34)] == [0, 33, 33, 33, None]
    assert [search(log, "error", offset, True) for offset in (99, 34, 33, 1, 0)] == [33, 33, 0, 0, None]
    assert search(log, "\xe9chec", 0) == search(log, "\xe9chec", 99, True) == 22
    assert search(log, "a.c", 0) == 22
    assert search(log, "f.ne", 0) is None


@pytest.mark.parametrize("shift", range(-8, 3))
def test_search_finds_text_across_blocks(log, shift, monkeypatch):
    monkeypatch.setattr(output_reader, "SEARCH_SECONDS", 0)
    log.write_bytes(b"\n" * (BLOCK + shift) + "n\xe9edle".encode() + b"\n" * (BLOCK + shift))
    for text in ("N\xc9EDLE", "edle"):
        assert search(log, text, 0) == search(log, text, 3 * BLOCK, True) == BLOCK + shift
