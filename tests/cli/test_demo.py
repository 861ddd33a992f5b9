"""`corral demo`, and the console's first start."""

import os
import signal

import pytest

from tests.support.corral import THIS_CHECKOUT
from tests.support.demo import quit_with_q, try_the_demo
from tests.support.terminal import Terminal
from tests.support.users import ANA, as_user


def test_the_demo_is_real_and_quitting_leaves_nothing():
    try_the_demo(THIS_CHECKOUT, quit_with_q)


@pytest.mark.lab
def test_the_demo_works_for_an_ordinary_user(installed):
    try_the_demo(as_user(ANA, installed), quit_with_q)


@pytest.mark.lab
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_a_signal_leaves_nothing_either(number):
    try_the_demo(THIS_CHECKOUT, lambda terminal: os.kill(terminal.pid, number))


def test_with_no_configuration_the_console_starts_a_server_that_outlives_it(corral):
    with Terminal(corral.program, env={"CORRAL_HOME": corral.home.path, "HOME": corral.work}) as terminal:
        terminal.wait_for("local")
        terminal.press("q")
        assert terminal.wait_for_exit() == 0
    assert corral.json("status")["agent_pids"].keys() == {"local"}


def test_with_a_configuration_the_console_starts_none(corral):
    corral.configure("")
    with Terminal(corral.program, env={"CORRAL_HOME": corral.home.path}) as terminal:
        assert terminal.wait_for_exit() == 1
    assert not corral.home.database.exists()
