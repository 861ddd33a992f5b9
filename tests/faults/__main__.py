"""`python -m tests.faults [--seed N] [--faults N [--vm-node] | --soak SECONDS]`, as root."""

import argparse

from tests.faults.soak import soak
from tests.faults.storm import storm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--faults", type=int, default=200)
parser.add_argument("--vm-node", action="store_true", help="add a virtual machine, and step its clock")
parser.add_argument("--soak", type=float)
options = parser.parse_args()

if options.soak:
    soak(options.seed, options.soak)
else:
    storm(options.seed, options.faults, options.vm_node)
