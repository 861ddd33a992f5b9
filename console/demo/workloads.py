"""The demonstration's jobs: small real programs, each with its own shape on the graphs.

Run as `python workloads.py NAME`. Together they use about a third of one core.
"""

import math
import mmap
import os
import random
import sys
import time
from itertools import count

MIB = 1 << 20
SLICE = 0.1


def work(load: float, seconds: float) -> None:
    """Uses `load` of a core, in slices so short that every sample sees the same."""
    for _ in range(round(seconds / SLICE)):
        started, enough = time.monotonic(), time.process_time() + load * SLICE
        while time.process_time() < enough:
            sum(range(2000))
        time.sleep(max(0, started + SLICE - time.monotonic()))


def take(mebibytes: float) -> mmap.mmap:
    """Memory that is really in use, and goes back to the kernel when it is dropped."""
    block = mmap.mmap(-1, int(mebibytes * MIB), mmap.MAP_PRIVATE)
    for page in range(0, len(block), mmap.PAGESIZE):
        block[page] = 1
    return block


def steady() -> None:
    with take(96):
        for step in count(1):
            work(0.07, 2)
            print(f"step {step:5}  residual {math.exp(-step / 60) * random.uniform(0.9, 1.1):.4e}")


def bursty() -> None:
    for frame in count(1):
        with take(random.uniform(40, 110)):
            work(random.uniform(0.15, 0.3), random.uniform(2, 4))
        print(f"frame {frame:04} rendered")
        time.sleep(random.uniform(5, 9))


def idle() -> None:
    with take(48):
        print("kernel ready; waiting for a cell to run")
        time.sleep(365 * 86400)


def rank() -> None:
    phase = random.uniform(0, math.tau)
    with take(64):
        for step in count(1):
            work(0.06 + 0.02 * math.sin(phase + step / 5), 1)
            if step % 5 == 0:
                print(f"{os.environ.get('CORRAL_NODE', 'rank')}: exchanged halos at step {step}")


def leaky() -> None:
    cache = [take(120)]
    for batch in count(1):
        cache.append(take(0.5))
        work(0.06, 1)
        if batch % 3 == 0:
            print(f"batch {batch}: loss {2.5 / math.log(batch + 2):.3f}, {len(cache)} batches cached")


def failing() -> None:
    print("reading reads_2.fastq")
    sys.exit("error: reads_2.fastq is truncated at line 48211")


if __name__ == "__main__":
    {job.__name__: job for job in (steady, bursty, idle, rank, leaky, failing)}[sys.argv[1]]()
