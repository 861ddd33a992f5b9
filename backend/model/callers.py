"""Who is asking."""

from msgspec import Struct

from backend.model.errors import CorralError


class Caller(Struct, frozen=True):
    uid: int
    gid: int
    name: str
    admin: bool

    def owns(self, uid: int) -> bool:
        return self.admin or self.uid == uid

    def must_be_admin(self, to: str) -> None:
        if not self.admin:
            raise CorralError(f"only an admin may {to}")


SYSTEM = "corral"  # the actor of what nobody asked for
