"""`python -m tests.faults [--seed N] [--faults N | --soak SECONDS]`, as root."""

import argparse

from tests.faults.storm import soak, storm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--faults", type=int, default=200)
parser.add_argument("--soak", type=float)
options = parser.parse_args()

if options.soak:
    soak(options.seed, options.soak)
else:
    storm(options.seed, options.faults)
