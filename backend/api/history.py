"""Requests about samples."""

from typing import Literal

from msgspec import Struct

from backend.api.request import Request

Unit = Literal["cores", "bytes", "bytes/s", "count", "count/s", "percent", ""]


class Metric(Struct, frozen=True):
    name: str
    unit: Unit


class Sample(Struct, kw_only=True, gc=False):
    time: float
    node: str
    cpu: float | None
    mem: int | None
    others: dict[str, float] = {}  # further metrics and sensors' values


class Line(Struct, kw_only=True):
    metric: Metric
    node: str | None  # None: the total over the nodes
    values: list[float | None]  # the peak of each interval; None is a gap


class Graphs(Struct, kw_only=True):
    start: float  # of the first interval
    step: float
    lines: list[Line]
    available: list[Metric]


class ShowGraphs(Request[Graphs], kw_only=True):
    """At most `points` values a line over `span` seconds, for a job or else a node.

    Without `end` the graphs end now, or when the job ended, and `follow` sends them again each second.
    """

    job: str | None = None
    node: str | None = None
    metrics: tuple[str, ...] = ("cpu", "mem")
    per_node: bool = False
    span: float = 300
    end: float | None = None
    points: int = 200
    follow: bool = False


class ListSamples(Request[list[Sample]], kw_only=True):
    """A job's stored samples, oldest first, in pages: each second where that is kept, else each minute."""

    id: str
    since: float | None = None
    per_minute: bool = False  # with every metric


class MonitorTick(Struct, kw_only=True):
    samples: list[Sample]
    silent: list[str] = []  # nodes that have timed out


class Monitor(Request[MonitorTick], kw_only=True):
    """A sample of each node every `period` seconds, until the job ends."""

    id: str
    period: float
