"""The cluster that `corral up` was asked for. It is kept in the home, so a plain `up` finds it again."""

import os
from typing import Any, Literal

import msgspec

from backend.config.home import Home
from backend.config.reading import BadKey
from backend.model.errors import CorralError

FILE_NAME = "up.json"


class Choices(msgspec.Struct, frozen=True, kw_only=True):
    local_nodes: int | None = None
    attach: Literal["slurm", "oar"] | None = None
    config: str | None = None
    # Options typed just now must agree with the file. Remembered ones give way to it.
    remembered: bool = False

    @classmethod
    def recall(cls, home: Home) -> Choices:
        file = home.path / FILE_NAME
        try:
            return msgspec.json.decode(file.read_bytes(), type=cls)
        except OSError:
            return cls(remembered=True)
        except msgspec.DecodeError:
            raise CorralError(
                f"{file} is damaged; remove it, and give `corral up` its options again"
            ) from None

    def or_recalled(self, home: Home) -> Choices:
        return self if self.as_options() else self.recall(home)

    def as_options(self) -> list[str]:
        if self.attach:
            return ["--attach", self.attach]
        return ["--local-nodes", str(self.local_nodes)] if self.local_nodes else []

    def remember(self, home: Home) -> None:
        draft = home.path / f"{FILE_NAME}.{os.getpid()}"
        draft.write_bytes(msgspec.json.encode(msgspec.structs.replace(self, remembered=True)))
        draft.replace(draft.with_name(FILE_NAME))

    def apply(self, tables: dict[str, Any]) -> dict[str, Any]:
        cluster = tables.get("cluster", {})
        if not isinstance(cluster, dict) or not self.as_options():
            return tables
        if self.attach:
            option, chosen = "--attach", dict[str, Any](kind=self.attach)
        else:
            nodes = [f"local[1-{self.local_nodes}]"]
            option, chosen = "--local-nodes", {"kind": "native", "nodes": nodes, "transport": "local"}
        if self.remembered and cluster.get("nodes"):
            return tables
        for key, value in chosen.items():
            if cluster.get(key) and str(cluster[key]).strip().lower() != str(value):
                if self.remembered:
                    return tables
                raise BadKey(f"cluster.{key}", f"disagrees with {option}; remove the key or the option")
        return tables | {"cluster": cluster | chosen}


NO_CHOICES = Choices()
