"""What agents say about samples (see agent/samples.py), with the bounds that a node is held to."""

from typing import Annotated

from msgspec import Meta, Struct

from backend.model.jobs import Usage

Count = Annotated[int, Meta(ge=0, le=1 << 62)]
Time = Annotated[float, Meta(ge=0, le=1 << 32)]
Name = Annotated[str, Meta(max_length=128)]
Loads = Annotated[list[Annotated[int, Meta(ge=0, le=100)] | None], Meta(max_length=8192)]


class JobTick(Struct, array_like=True, gc=False):
    label: str
    millicores: Count | None
    mem: Count | None
    cpu_milliseconds: Count
    mem_peak: Count | None


class Tick(Struct, array_like=True, gc=False):
    time: Time
    millicores: Count | None
    mem: Count
    mem_total: Count
    loads: Annotated[str, Meta(max_length=8192)]
    jobs: list[JobTick]


class Minute(Struct, gc=False):
    label: Name
    time: Annotated[int, Meta(ge=0, le=1 << 32, multiple_of=60)]
    seconds: Annotated[int, Meta(ge=1, le=60)]
    block: Annotated[bytes, Meta(max_length=1024)]
    metrics: Annotated[list[float | None], Meta(max_length=256)]
    named: Annotated[dict[Name, tuple[float, float]], Meta(max_length=4096)]
    loads: Annotated[list[Loads], Meta(max_length=2)]
    usage: Usage
    last: bool


class Samples(Struct):
    minutes: list[Minute]


class Greeting(Struct):
    time: Time
    unsent: list[Minute]


class Clock(Struct):
    time: float
    offset: float


class SensorTrouble(Struct):
    label: Name
    sensor: Name
    message: str
