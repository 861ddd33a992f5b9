import json
import os

from backend.agent.spool import BLOCK, Spool


class Wire:
    def __init__(self):
        self.frames = []

    def send(self, line):
        self.frames.append(json.loads(line))


def drain(spool):
    spool.send_to(wire := Wire())
    return [frame["body"] for frame in wire.frames]


def test_a_full_spool_drops_its_oldest(tmp_path):
    spool = Spool(str(tmp_path), "samples", limit=3 * BLOCK)
    for number in range(10):
        spool.add(number)
    assert drain(spool) == [7, 8, 9]
    assert len(os.listdir(tmp_path / "samples")) == 3


def test_a_report_cut_short_by_a_crash_costs_only_itself(tmp_path):
    spool = Spool(str(tmp_path), "job")
    for word in ("one", "two", "three"):
        spool.add(word)
    sorted((tmp_path / "job").iterdir(), key=lambda path: int(path.name))[1].write_text('"tw')
    assert drain(Spool(str(tmp_path), "job")) == ["one", "three"]


def test_reports_wait_in_memory_when_they_cannot_be_written(tmp_path):
    spool = Spool(str(tmp_path / "spool"), "job")
    (tmp_path / "spool").touch()
    spool.add("kept")
    assert drain(spool) == ["kept"]


def test_numbers_rise_from_one_agent_to_the_next(tmp_path):
    wire = Wire()
    for _ in range(3):
        spool = Spool(str(tmp_path), "job")
        spool.send_to(wire)
        spool.add(None)
        spool.acknowledge(wire.frames[-1]["seq"])
    numbers = [frame["seq"] for frame in wire.frames]
    assert len(numbers) == 3 and numbers == sorted(set(numbers))


def test_a_name_that_is_not_utf8_still_makes_valid_json(tmp_path):
    spool = Spool(str(tmp_path), "job")
    spool.add(os.fsdecode(b"a\xffb"))
    assert drain(spool) == ["a?b"]
