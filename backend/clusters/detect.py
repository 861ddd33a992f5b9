"""Which scheduler this machine belongs to."""

import os
import shutil
from typing import Literal

OAR_CONF = "/etc/oar/oar.conf"
_SLURM_CONFS = (
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/run/slurm/conf/slurm.conf",  # cached by slurmd or sackd where the controller hands it out
)


def detect() -> Literal["slurm", "oar"] | None:
    """Looks for commands and configuration; asks no daemon, so that it cannot hang."""
    squeue = shutil.which("squeue")
    if squeue and _slurm_is_configured(squeue):
        return "slurm"
    if shutil.which("oarstat") and _oar_is_configured():
        return "oar"
    return None


def _slurm_is_configured(squeue: str) -> bool:
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(squeue)))
    told = os.environ.get("SLURM_CONF") or os.environ.get("SLURM_CONF_SERVER")
    return bool(told) or any(map(os.path.exists, (*_SLURM_CONFS, f"{prefix}/etc/slurm.conf")))


def _oar_is_configured() -> bool:
    """The packages install an oar.conf with no database password."""
    try:
        return bool(read_oar_conf(oar_conf_path()).get("DB_BASE_PASSWD_RO"))
    except OSError as error:
        return isinstance(error, PermissionError) and os.path.exists("/var/log/oar.log")


def oar_conf_path() -> str:
    return os.environ.get("OARCONFFILE", OAR_CONF)


def read_oar_conf(path: str) -> dict[str, str]:
    """KEY="value" lines; the last of a key counts."""
    values = {}
    with open(path, errors="replace") as file:
        for line in file:
            key, equals, value = (part.strip() for part in line.partition("="))
            if equals and not key.startswith("#"):
                quoted = value[:1] in ("'", '"')
                values[key] = value[1:].partition(value[0])[0] if quoted else value.partition("#")[0].strip()
    return values
