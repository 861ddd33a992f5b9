"""The agent's code, made ready to travel. This module runs on the server."""

from __future__ import annotations

import hashlib
import json
import os
import zlib
from functools import cached_property
from pathlib import Path

from .bootstrap import Order

TOO_OLD = "needs Python 3.9 or later"
VERSION_CHECK = f'import sys; sys.version_info < (3, 9) and sys.exit("{TOO_OLD}")'


class Package:
    """Read once, so that an upgrade on disk cannot give a running server's nodes a different agent."""

    def __init__(self, folder: Path = Path(__file__).parent) -> None:
        self._root = folder.parent.parent
        self._files = {"backend/__init__.py": ""} | {
            str(path.relative_to(self._root)): path.read_text("utf-8")
            for path in sorted(folder.rglob("*.py"))
        }
        self._launcher = self._files["backend/agent/bootstrap.py"].encode()
        self.digest = hashlib.sha256(json.dumps(self._files).encode()).hexdigest()[:16]
        self.arguments = ["-ISc", f"{VERSION_CHECK}; exec(sys.stdin.buffer.read({len(self._launcher)}))"]

    @cached_property
    def archive(self) -> bytes:
        packed = zlib.compress(json.dumps(self._files).encode())
        return b"%d\n%b" % (len(packed), packed)

    def order(
        self,
        cluster: str,
        node: str,
        *,
        folder: str | None = None,
        sudo: bool = False,
        systemd: bool = True,
        patience: float = 30.0,
    ) -> Order:
        """With a `folder`, the agent is a local one, and runs from the installed package."""
        return Order(
            marker=f"corral-{os.urandom(12).hex()}",
            cluster=cluster,
            node=node,
            digest=self.digest,
            sudo=self.arguments if sudo else None,
            folder=os.path.abspath(folder) if folder else None,
            code=str(self._root) if folder else None,
            systemd=systemd,
            patience=patience,
        )

    def opening(self, order: Order) -> bytes:
        """What to write first to an interpreter that was started with `arguments`."""
        return self._launcher + json.dumps(order).encode() + b"\n"
