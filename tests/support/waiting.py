"""Waiting for conditions. Standard library only, for the agent's tests."""

import asyncio
import inspect
import time

PATIENCE = 45


def _describe(condition, what):
    return f"timed out waiting for {what or inspect.getsource(condition).strip()}"


def wait_until(condition, what=None, timeout=PATIENCE, every=0.03):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, _describe(condition, what)
        time.sleep(every)
    return value


async def eventually(condition, what=None, timeout=PATIENCE, every=0.02):
    """As `wait_until`; the condition may be a coroutine function."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        assert time.monotonic() < deadline, _describe(condition, what)
        await asyncio.sleep(every)
