"""How a part of the server answers requests."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

from backend.api.jobs import Input
from backend.model.callers import Caller


@dataclass(slots=True)
class Call:
    caller: Caller
    inputs: asyncio.Queue[Input] = field(default_factory=asyncio.Queue)


# An async generator. It is resumed only once the client has taken the last item, and is cancelled
# when the client cancels or leaves; work that must finish anyway belongs in a task of its own.
Handler = Callable[[Call, Any], AsyncIterator[Any]]
Routes = dict[type, Handler]
