"""How samples travel and are stored. Times are on the server's clock; the label "" is the node itself.

    push `tick`       [time, millicores, memory, total memory, loads, [JOB, ...]]
      JOB             [label, millicores, memory, CPU milliseconds so far, peak memory]
    report `samples`  {"minutes": [Minute, ...]}
    report `sensor`   {"label": ..., "sensor": ..., "message": ...}

`loads` has a character for each CPU number: "-" if it is offline, else LOADS[percent // 2].
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import log
from typing import TypedDict

NODE = ""
LOADS = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmno"
OFFLINE = "-"

# Each has a column for its mean and one for its maximum. Other metrics are stored by name.
METRICS = (
    "cpu",
    "mem",
    "cache",
    "swap",
    "major_faults",
    "cpu_user",
    "cpu_system",
    "disk_read",
    "disk_write",
    "pressure_cpu",
    "pressure_mem",
    "pressure_io",
    "threads",
    "processes",
    "vmem",
    "forks",
)


class Minute(TypedDict):
    """A job's or the node's samples in one minute of the clock."""

    label: str
    time: int
    seconds: int  # how many samples
    block: str  # base64 of `encode_block`
    metrics: list[float | None]  # the mean and the maximum of each of METRICS
    named: dict[str, list[float]]  # mean and maximum
    loads: list[list[int | None]]  # the node's only: each CPU's mean, then each one's maximum, in percent
    usage: dict[str, float | None]  # a job's only: its totals so far
    last: bool  # the job has left this node


class SensorSettings(TypedDict):
    name: str
    command: str
    per: str
    interval: float
    timeout: float


class SamplingSettings(TypedDict):
    """The `sampling` part of the settings in `hello`, answered by {"time": ..., "unsent": [Minute, ...]}."""

    sensors: list[SensorSettings]
    paired: bool  # push two seconds' ticks in one write


# A value is kept as the nearest of levels 1.9% apart, so it is off by under 1%. Level 0 is a gap and
# level 1 is zero. Steps between levels are written as characters, and deflated.
_HEADER = struct.Struct("<IB")  # first second, count
_RATIO = 1.019
_LEVELS = 2048
_PER_LOG = 1 / log(_RATIO)
_ONE_CORE, _ONE_BYTE = 370, 2  # the levels of 1
_WINDOW = -9
_MOST_STEP_BYTES = 2048


def _steps(values: Sequence[float | None], one: int) -> str:
    steps, previous = [], 0
    for value in values:
        if value:
            level = min(max(one + round(log(value) * _PER_LOG), 2), _LEVELS - 1)
        else:
            level = 0 if value is None else 1
        step, previous = level - previous, level
        steps.append(chr(2 * step if step >= 0 else -2 * step - 1))
    return "".join(steps)


def encode_block(start: int, cpu: Sequence[float | None], mem: Sequence[float | None]) -> bytes:
    """Up to 255 consecutive seconds of cores and bytes. Blocks can be joined end to end."""
    packer = zlib.compressobj(6, zlib.DEFLATED, _WINDOW, 2)
    steps = _steps(cpu, _ONE_CORE) + _steps(mem, _ONE_BYTE)
    return _HEADER.pack(start, len(cpu)) + packer.compress(steps.encode()) + packer.flush()


def block_span(block: bytes) -> tuple[int, int]:
    """Its first second and the one after its last. Raises ValueError unless it is exactly one block."""
    try:
        start, count = _HEADER.unpack_from(block)
        unpacker = zlib.decompressobj(_WINDOW)
        unpacker.decompress(block[_HEADER.size :], _MOST_STEP_BYTES)
    except (struct.error, zlib.error) as error:
        raise ValueError("not a block of samples") from error
    if not unpacker.eof or unpacker.unused_data:
        raise ValueError("not one block of samples")
    return start, start + count


class BlockDecoder:
    """Holds tables that only the server needs."""

    def __init__(self, gap: float) -> None:
        self._step = {chr(code): -(code + 1) // 2 if code % 2 else code // 2 for code in range(2 * _LEVELS)}
        self._cores, self._bytes = (
            {
                0: gap,
                1: 0.0,
                **{level: float(f"{_RATIO ** (level - one):.4g}") for level in range(2, _LEVELS)},
            }
            for one in (_ONE_CORE, _ONE_BYTE)
        )

    def decode(self, data: bytes) -> Iterator[tuple[int, list[float], list[float]]]:
        """The first second, cores and bytes of each block. Raises ValueError on anything else."""
        step = self._step.__getitem__
        while data:
            try:
                start, count = _HEADER.unpack_from(data)
                unpacker = zlib.decompressobj(_WINDOW)
                steps = unpacker.decompress(data[_HEADER.size :], _MOST_STEP_BYTES).decode()
                cpu = list(map(self._cores.__getitem__, accumulate(map(step, steps[:count]))))
                mem = list(map(self._bytes.__getitem__, accumulate(map(step, steps[count:]))))
            except (struct.error, zlib.error, KeyError) as error:
                raise ValueError("not a block of samples") from error
            if not unpacker.eof or len(steps) != 2 * count:
                raise ValueError("a block of samples is cut short")
            yield start, cpu, mem
            data = unpacker.unused_data
