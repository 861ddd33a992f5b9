"""A multi-node job's SSH key."""

import hmac

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from backend.agent.protocol import JobKey
from backend.model.jobs import Job

SECRET_MARK = "job-key-secret"


def key_of(job: Job, secret: str) -> JobKey:
    """Derived, so that a launch that is repeated after a crash gives every node the same one."""
    key = Ed25519PrivateKey.from_private_bytes(
        hmac.digest(secret.encode(), f"{job.key} {job.submitted}".encode(), "sha256")
    )
    return {
        "private": key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()).decode(),
        "public": key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode(),
        "hosts": {},
    }
