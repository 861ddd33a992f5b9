"""How nodes are reached."""

from backend.config.values import Section


class Ssh(Section, kw_only=True):
    config: str | None = None  # by default, the user's and the system's ssh_config
