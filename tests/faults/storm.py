"""Runs the workload under seeded faults."""

import random
import time
from collections import Counter
from contextlib import ExitStack

from tests.faults import faults
from tests.faults.checks import check_long_jobs, conclude
from tests.faults.ground import proving_ground
from tests.faults.node_clock import STEPS, ClockStep
from tests.faults.workload import Workload


def _target(fault):
    return "clock" if isinstance(fault, ClockStep) else "node" if fault in faults.OF_A_NODE else "server"


def deal(chance, count, vm):
    """Yields faults alone or two together. Every kind comes once before any comes again."""
    cards = []
    while len(cards) < count:
        deck = [*map(ClockStep, STEPS if vm else ()), *faults.ALL]
        cards += chance.sample(deck, len(deck))
    del cards[count:]
    while cards:
        together = [cards.pop(0)]
        if cards and _target(cards[0]) != _target(together[0]) and chance.random() < 0.6:
            together.append(cards.pop(0))
        yield sorted(together, key=lambda fault: faults.ALL.index(fault) if fault in faults.ALL else -1)


def _stalls_of_the_emulator(node):
    stalls, now = node.stalls(), time.time()
    for start, end in stalls:
        print(f"{now + start:.0f} the emulator stood still for {end - start:.1f} s")
    return [(node.name, now + start, now + end) for start, end in stalls]


def storm(seed, count, vm):
    chance, dealt, unsampled = random.Random(seed), Counter(), []
    with proving_ground(vm) as ground:
        names = ground.nodes.names + ["vm"] * 2 * vm
        with Workload(ground, seed).running() as workload:
            for together in deal(chance, count, vm):
                step = together[0] if isinstance(together[0], ClockStep) else None
                node = ground.nodes["vm" if step else chance.choice(names)]
                length, kinds = chance.choice([0.3, 1, 2, 7]), [fault.__name__ for fault in together]
                print(
                    f"{time.time():.0f} {dealt.total() + 1}: {' and '.join(kinds)}, {node.name}, {length} s",
                    flush=True,
                )
                time.sleep(chance.uniform(0.5, 1.5))
                began = time.time()
                with ExitStack() as stack:
                    for fault in together:
                        stack.enter_context(fault(ground, node))
                    time.sleep(length)
                dealt.update(kinds)
                with workload.paused():
                    ground.settle()
                    if faults.upgrade in together:
                        unsampled += [(name, began, time.time()) for name in ground.nodes.names]
                    elif faults.kill_agent in together:
                        unsampled.append((node.name, began, time.time()))
                    check_long_jobs(ground, workload)
                    if step:
                        step.check_timers(ground, node)
        if vm:
            unsampled += _stalls_of_the_emulator(ground.nodes["vm"])
        conclude(ground, workload, unsampled)
    print(f"seed {seed}: {dealt.total()} faults, {dict(dealt)}")
