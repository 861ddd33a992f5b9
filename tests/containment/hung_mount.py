"""A FUSE mount whose server never answers: whoever touches it is stuck where no signal reaches."""

import ctypes
import os
import struct
import subprocess
import sys
from contextlib import contextmanager

_INIT, _LOOKUP = 26, 1


@contextmanager
def hung_mount(folder):
    """Yields the server, which has a `path` to touch, and prints a line each time that someone does."""
    import pytest

    if os.geteuid() != 0 or not os.path.exists("/dev/fuse"):
        pytest.skip("needs root and FUSE")
    folder.mkdir()
    command = ["unshare", "--mount", sys.executable, "-IS", __file__, str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline()
            server.path = f"/proc/{server.pid}/root{folder}/file"
            yield server
        finally:
            server.kill()


def _serve(folder):
    fuse = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={fuse},rootmode=40000,user_id=0,group_id=0,allow_other".encode()
    assert ctypes.CDLL(None).mount(b"hung", folder.encode(), b"fuse", 0, options) == 0
    while True:
        _, operation, unique = struct.unpack_from("IIQ", os.read(fuse, 1 << 20))
        if operation == _INIT:
            os.write(fuse, struct.pack("IiQIIIIHHI", 40, 0, unique, 7, 22, 0, 0, 0, 0, 4096))
        if operation in (_INIT, _LOOKUP):
            print(flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
