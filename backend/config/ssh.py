"""How nodes are reached."""

from backend.config.values import Duration, Section


class Ssh(Section, kw_only=True):
    config: str | None = None  # by default, the user's and the system's ssh_config
    sudo: bool = True  # a login other than root runs the agent through `sudo -n`, where that is allowed
    connect_timeout: Duration = Duration(10)  # unless ssh_config has a ConnectTimeout
