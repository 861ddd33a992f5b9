"""The node's users. A job may run under a uid that has no account."""

from __future__ import annotations

import os
import pwd


def account_of(uid: int) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwuid(uid)
    except KeyError:
        return None


def name_of(uid: int) -> str:
    account = account_of(uid)
    return account.pw_name if account else str(uid)


def groups_of(uid: int, gid: int) -> list[int]:
    account = account_of(uid)
    return os.getgrouplist(account.pw_name, gid) if account else [gid]
