"""What corral may do by itself to an attached scheduler: nothing, unless asked."""

from typing import Literal

from backend.config.values import Section, Size


class Attach(Section, kw_only=True):
    auto_drain: bool = False  # drain a node that fails its checks, and undrain it once it passes
    on_memory_limit: Literal["ignore", "warn", "suspend", "kill"] = "ignore"  # a job uses more than it asked
    memory_per_cpu: Size | None = None  # the limit of a job that asked for no memory, as OAR's do
