"""Checks, healing and notifications."""

from typing import Literal

from backend.config.values import Duration, Section


class Check(Section, kw_only=True):
    name: str
    command: str


class Health(Section, kw_only=True):
    interval: Duration = Duration(60)
    checks: tuple[Check, ...] = ()


class Step(Section, kw_only=True):
    name: str
    command: str
    on: Literal["node", "server"] = "node"


class Healing(Section, kw_only=True):
    auto: bool = False
    steps: tuple[Step, ...] = ()


class Notify(Section, kw_only=True):
    pass
