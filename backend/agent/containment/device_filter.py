"""Denies devices to a v2 cgroup, which takes a BPF program."""

from __future__ import annotations

import errno
import os
import struct
import sys
from collections.abc import Sequence

from ..syscalls import libc
from .base import DeviceNumber

_BPF_SYSCALL = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361, "ppc64": 361, "s390x": 351}
_PROG_LOAD, _PROG_ATTACH = 5, 8
_PROG_TYPE_CGROUP_DEVICE, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI = 15, 6, 2
_DEVICE_TYPE = {"b": 1, "c": 2}
_LOAD_WORD, _AND, _JUMP_UNLESS_EQUAL, _MOVE, _EXIT = 0x61, 0x57, 0x55, 0xB7, 0x95


def deny_devices(cgroup: str, denied: Sequence[DeviceNumber]) -> None:
    """The filter lasts as long as the cgroup does."""
    import ctypes

    number = _BPF_SYSCALL.get(os.uname().machine)
    if number is None:
        raise OSError(errno.ENOSYS, f"corral cannot deny devices on {os.uname().machine}")

    def bpf(command: int, attributes: bytes) -> int:
        return libc("syscall", ctypes.c_long(number), command, attributes, len(attributes))

    program = _device_program(denied)
    code, licence = ctypes.create_string_buffer(program), ctypes.create_string_buffer(b"")
    addresses = ctypes.addressof(code), ctypes.addressof(licence)
    target = os.open(cgroup, os.O_RDONLY)
    try:
        loaded = bpf(_PROG_LOAD, struct.pack("IIQQ", _PROG_TYPE_CGROUP_DEVICE, len(program) // 8, *addresses))
        try:
            bpf(_PROG_ATTACH, struct.pack("IIII", target, loaded, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI))
        finally:
            os.close(loaded)
    finally:
        os.close(target)


def _device_program(denied: Sequence[DeviceNumber]) -> bytes:
    """Returns 0 for a denied device and 1 for any other. Register 1 points to type, major and minor."""
    program = [_instruction(_LOAD_WORD, 2 + field, source=1, offset=4 * field) for field in range(3)]
    program.append(_instruction(_AND, 2, value=0xFFFF))  # the upper half is the kind of access
    for kind, major, minor in denied:
        for field, value in enumerate((_DEVICE_TYPE[kind], major, minor)):
            program.append(_instruction(_JUMP_UNLESS_EQUAL, 2 + field, offset=4 - field, value=value))
        program += [_instruction(_MOVE, 0, value=0), _instruction(_EXIT, 0)]
    return b"".join([*program, _instruction(_MOVE, 0, value=1), _instruction(_EXIT, 0)])


def _instruction(code: int, register: int, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    registers = source << 4 | register if sys.byteorder == "little" else register << 4 | source
    return struct.pack("=BBhi", code, registers, offset, value)
