"""Why a request to a node failed."""

from backend.model.errors import CorralError


class AgentRefusal(CorralError):
    """The agent answered with an error. `event` is the node's word, so check it before raising it."""

    def __init__(self, message: str, event: str | None = None) -> None:
        super().__init__(message)
        self.event = event


class Unreachable(CorralError):
    """With `sent`, the request may have arrived and been carried out."""

    def __init__(self, node: str, reason: str, *, sent: bool = False) -> None:
        super().__init__(f"cannot reach {node}: {reason}")
        self.reason = reason
        self.sent = sent


class AgentTimeout(CorralError):
    """The node is there, but has not finished the request."""


class ConnectFailure(CorralError):
    """`lasting`: only a person can mend it, and quick retries would just fill the node's log."""

    def __init__(self, reason: str, *, lasting: bool = False) -> None:
        super().__init__(reason)
        self.lasting = lasting
