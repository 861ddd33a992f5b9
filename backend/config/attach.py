"""What corral may do by itself to an attached scheduler: nothing, unless asked."""

from backend.config.values import Section


class Attach(Section, kw_only=True):
    auto_drain: bool = False
