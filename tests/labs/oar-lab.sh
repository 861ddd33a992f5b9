#!/bin/bash
# A throw-away OAR cluster with the nodes node1 and node2. Needs root and cgroup v1, the only kind
# that OAR 2.5.9 drives.
#
#   oar-lab.sh up | exec CMD... | down
#
# LAB_CONF  oar.conf lines for `up`
#
# Each node has its own /tmp, /dev and cgroup root. From the head, node N's jobs are in
# /sys/fs/cgroup/CONTROLLER/nodeN/oar/USER_JOBID. Database logins: oar/oar and oar_ro/oar_ro.
# See scheduler-lab.sh for the rest.
lab=oar-lab
nodes=(node1 node2)
programs=(oar-server oar-database oarsub)
packages=(oar-server oar-server-pgsql oar-node oar-user oar-user-pgsql postgresql)
source "$(dirname "$0")/scheduler-lab.sh"
export LC_ALL=C.UTF-8

# OAR writes links into /dev, and after a job it empties the temporary folders of the user's files.
boot_node() {
    local dev=/run/lab/dev-$1 folder
    hostname "$1"
    mount_cgroups
    for folder in /tmp /var/tmp; do mount -t tmpfs -o mode=1777 lab $folder; done
    mount --mkdir -t tmpfs -o mode=755 lab "$dev"
    cp -a /dev/{null,zero,full,random,urandom,tty,fd,stdin,stdout,stderr} "$dev"
    mkdir "$dev/pts"
    mkdir -m 1777 "$dev/shm"
    ln -s pts/ptmx "$dev/ptmx"
    mount -t devpts -o newinstance,ptmxmode=666,gid=5 devpts "$dev/pts"
    mount --move "$dev" /dev
    /usr/sbin/sshd -f /etc/oar/sshd_config -E /var/log/sshd.log \
        -o "ListenAddress=$1" -o "PidFile=/run/oar-sshd-$1.pid"
    start_sshd "$1"
}

start_database() {
    local bin
    bin=$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1)
    printf '%s\n' 'DB_BASE_PASSWD="oar"' 'DB_BASE_PASSWD_RO="oar_ro"' "${LAB_CONF:-}" >>/etc/oar/oar.conf
    install -d -o postgres /run/lab/db /run/postgresql
    runuser -u postgres -- "$bin/initdb" -D /run/lab/db --auth-local=peer --auth-host=scram-sha-256
    runuser -u postgres -- "$bin/pg_ctl" -D /run/lab/db -w start
    oar-database --create --db-is-local
}

first_cpus() {
    local range
    for range in $(tr , ' ' </sys/fs/cgroup/cpuset/cpuset.cpus); do seq "${range%-*}" "${range#*-}"; done | sed -n 1,2p
}

boot() {
    local node hierarchy cpu core=0
    ! is_cgroup2 || die "needs cgroup v1"
    install -o oar -m 644 /dev/null /var/log/oar.log
    start_database
    for node in "${nodes[@]}"; do (
        for hierarchy in /sys/fs/cgroup/*; do
            new_cgroup "$hierarchy/$node"
            echo $BASHPID >"$hierarchy/$node/cgroup.procs"
        done
        exec unshare --mount --uts --ipc --cgroup bash "$self" _node "$node"
    ) done
    oar-server &
    until ss -Hltn 'sport = 6666' | grep -q .; do sleep 0.1; done
    oarproperty -a core
    for node in "${nodes[@]}"; do  # every node offers the same CPUs: the first two of this machine
        for cpu in $(first_cpus); do
            oarnodesetting -a -h "$node" -p "core=$((++core))" -p "cpuset=$cpu"
        done
    done
}

is_ready() { ! oarnodes -s | grep -E '[0-9]+ *:' | grep -qv Alive; }

main "$@"
