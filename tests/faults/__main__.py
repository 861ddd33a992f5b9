"""`python -m tests.faults [--seed N] [--faults N | --soak SECONDS]`, as root."""

import argparse
import ctypes
import subprocess

from tests.faults.storm import soak, storm

CLONE_NEWNS = 0x20000

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--faults", type=int, default=200)
parser.add_argument("--soak", type=float)
options = parser.parse_args()

assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0, "needs root"
subprocess.run(["mount", "--make-rprivate", "/"], check=True)
if options.soak:
    soak(options.seed, options.soak)
else:
    storm(options.seed, options.faults)
