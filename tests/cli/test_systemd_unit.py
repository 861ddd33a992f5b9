"""config/corral.service under a real systemd."""

import sys

import pytest

from tests.support.vm import needs_vm, run_in_vm

SCRIPT = r"""
set -eux
mkdir -p /opt/corral/bin /etc/corral
printf '#!/bin/sh\nexec "%s" -P -m console.cli "$@"\n' "$0" >/opt/corral/bin/corral
chmod +x /opt/corral/bin/corral
cp config/corral.service /etc/systemd/system/
PATH=/opt/corral/bin:$PATH
cd /tmp
trap 'journalctl --no-pager -u corral | tail -n 30' EXIT
: >/etc/corral/corral.toml
systemctl daemon-reload

systemctl start corral
id=$(corral run -- sleep 3600)
corral wait "$id" --state running

echo 'queues = [{name = "default"}, {name = "added"}]' >/etc/corral/corral.toml
systemctl reload corral
until corral queue list added; do sleep 1; done
echo 'wrong = 1' >/etc/corral/corral.toml
if systemctl reload corral; then exit 1; fi
corral queue list added

: >/etc/corral/corral.toml
systemctl restart corral
corral ps "$id" | grep sleep
corral kill "$id"
systemctl stop corral
systemctl show corral --property Result --property NRestarts
"""


@pytest.mark.lab
@pytest.mark.timeout(1000)
@needs_vm
def test_the_unit_is_ready_reloads_and_restarts_with_its_jobs_running():
    output = run_in_vm("bash", "-c", SCRIPT, sys.executable, init="systemd")
    assert {"Result=success", "NRestarts=0"} <= set(output.splitlines())
