"""Asking the running server, and reporting what an action did."""

from collections.abc import Iterable, Iterator

from backend.api.client import Client
from backend.api.request import Outcome, Request
from backend.config.home import Home
from console.cli.terminal import complain, say
lazy from backend.model.filters import join_words
lazy from console.cli.machine import show_json


def call[Reply](request: Request[Reply]) -> Reply:
    with Client(Home.find()) as client:
        return client.call(request)


def stream[Reply](request: Request[Reply]) -> Iterator[Reply]:
    with Client(Home.find()) as client:
        yield from client.stream(request)


def filter_text(words: list[str]) -> str:
    if not words:
        return ""
    return join_words(words)


def report(outcomes: Iterable[Outcome], noun: str, as_json: bool, force_with: str = "") -> int:
    """A line for each target, on stderr where it failed."""
    outcomes = list(outcomes)
    if as_json:
        show_json(outcomes)
    for outcome in outcomes:
        names_itself = outcome.message.startswith("there is no ")
        line = outcome.message if names_itself else f"{noun} {outcome.target}: {outcome.message}"
        if not outcome.ok:
            advise = outcome.needs_force and force_with not in line
            complain(f"{line}\nAdd {force_with} to do it all the same." if advise else line)
        elif not as_json:
            say(line)
    return 0 if all(outcome.ok for outcome in outcomes) else 1
