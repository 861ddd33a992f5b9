# shellcheck shell=bash
# What slurm-lab.sh and oar-lab.sh share. A lab has its own network (loopback only), processes, IPC,
# host name, mounts and cgroup root; its cgroups lie beneath those of the shell that ran `up`.
# Changes to /etc, /home, /run, /var/lib and /var/log stay in the lab. Its head sees the machine's /tmp.
#
# Inside, root reaches every node with plain `ssh NODE`, and there are two users, alice and bob.
#
# LAB_NAME  name of the lab's cgroups and folder; labs with different names run side by side
# LAB_DIR   the lab's folder (default /var/tmp/LAB_NAME)
#
# The script that sources this one sets `lab`, `programs` and `nodes`, defines `boot` (start the
# scheduler) and `is_ready` (run inside until it succeeds), then calls `main`.
set -euo pipefail

export LAB_NAME=${LAB_NAME:-$lab}
LAB_DIR=$(realpath -m "${LAB_DIR:-/var/tmp/$LAB_NAME}")
export LAB_DIR PATH=$PATH:/usr/sbin:/sbin
self=$(realpath "$0")

die() { echo "$lab: $*" >&2; exit 1; }

is_cgroup2() { [[ -e /sys/fs/cgroup/cgroup.controllers ]]; }

new_cgroup() {  # a v1 cpuset takes no process until it has CPUs and memory nodes
    local file
    mkdir "$1"
    for file in cpuset.cpus cpuset.mems; do
        if ! is_cgroup2 && [[ -e $1/$file ]]; then cat "$1/../$file" >"$1/$file"; fi
    done
}

make_cgroups() {
    local controllers parent mount
    while IFS=: read -r _ controllers parent; do
        if is_cgroup2; then
            [[ -z $controllers ]] || continue
            mount=/sys/fs/cgroup
        else
            [[ $controllers ]] || continue
            mount=$(findmnt -nf -t cgroup -O "$controllers" -o TARGET) || continue
        fi
        new_cgroup "$mount${parent%/}/$LAB_NAME"
        echo "$mount${parent%/}/$LAB_NAME $controllers" >>"$LAB_DIR/cgroups"
    done <<<"$(cat /proc/self/cgroup)"
}

join_cgroups() {
    local path
    while read -r path _; do
        if [[ -d $path/init.scope ]]; then path=$path/init.scope; fi
        echo $$ >"$path/cgroup.procs"
    done <"$LAB_DIR/cgroups"
}

mount_cgroups() {  # anew, so that the root is this cgroup namespace's
    local controllers
    if is_cgroup2; then
        umount /sys/fs/cgroup
        mount -t cgroup2 lab /sys/fs/cgroup
        mkdir /sys/fs/cgroup/init.scope /sys/fs/cgroup/system.slice
        echo $$ >/sys/fs/cgroup/init.scope/cgroup.procs
        echo +cpuset +cpu +memory +pids |
            tee /sys/fs/cgroup/{,system.slice/}cgroup.subtree_control
        return
    fi
    mount -t tmpfs -o mode=755 lab /sys/fs/cgroup
    while IFS=: read -r _ controllers _; do
        [[ $controllers && $controllers != name=* ]] || continue
        mount --mkdir -t cgroup -o "$controllers" lab "/sys/fs/cgroup/$controllers"
    done <<<"$(cat /proc/self/cgroup)"
}

overlay() {
    mkdir -p "/run/lab/upper$1" "/run/lab/work$1"
    mount -t overlay -o "lowerdir=$1,upperdir=/run/lab/upper$1,workdir=/run/lab/work$1" lab "$1"
}

set_up_ssh() {
    mkdir /run/sshd
    ssh-keygen -qt ed25519 -N '' -f /run/lab/host-key
    ssh-keygen -qt ed25519 -N '' -f /run/lab/root-key
    echo "$(IFS=,; echo "${nodes[*]}") $(cat /run/lab/host-key.pub)" >/etc/ssh/ssh_known_hosts
    printf '%s\n' 'Match localuser root' 'IdentityFile /run/lab/root-key' >/etc/ssh/ssh_config
    cat >/run/lab/sshd_config <<CONF
HostKey /run/lab/host-key
AuthorizedKeysFile /run/lab/root-key.pub
AllowUsers root
UsePAM no
CONF
    usermod -p '*' root  # sshd refuses a locked account
}

start_sshd() {
    /usr/sbin/sshd -f /run/lab/sshd_config -E /var/log/sshd.log \
        -o "ListenAddress=$1" -o "PidFile=/run/sshd-$1.pid"
}

# Process 1 of the namespaces: when it is killed, the whole lab dies with it.
init() {
    local node number=0
    hostname head
    ip link set lo up
    ip address add 127.0.0.2/8 dev lo  # Slurm's resolver wants more than 127.0.0.1
    mount -t tmpfs -o mode=755 lab /run
    mount_cgroups
    for folder in /etc /home /var/lib /var/log; do overlay $folder; done
    rm -f /etc/hosts
    echo '127.0.0.1 localhost head' >/etc/hosts
    for node in "${nodes[@]}"; do echo "127.0.1.$((++number)) $node" >>/etc/hosts; done
    useradd -m -s /bin/bash -u 61001 alice 2>/dev/null
    useradd -m -s /bin/bash -u 61002 bob 2>/dev/null
    set_up_ssh
    boot
    touch "$LAB_DIR/booted"
    while :; do sleep infinity & wait; done  # bash reaps the orphans meanwhile
}

lab_pid() {  # the lab's first process, if that process still lives
    local pid
    [[ -f $LAB_DIR/pid ]] && read -r pid <"$LAB_DIR/pid" &&
        grep -qzxF "$LAB_DIR" "/proc/$pid/cmdline" 2>/dev/null && echo "$pid"
}

up() {
    [[ ! -e $LAB_DIR ]] || die "$LAB_DIR exists; run down first"
    hash "${programs[@]}" sshd ip pgrep || die "install these packages: ${packages[*]} openssh-server iproute2 procps"
    mkdir -p "$LAB_DIR"
    chmod 755 "$LAB_DIR"
    touch "$LAB_DIR/cgroups"
    trap 'tail "$LAB_DIR"/*.log >&2 || true; down' EXIT
    make_cgroups
    (cd /; exec setsid bash "$self" _start) </dev/null >"$LAB_DIR/init.log" 2>&1 &
    while ((SECONDS < 150)) && kill -0 $! 2>/dev/null; do
        sleep 0.2
        pgrep -P $! >"$LAB_DIR/pid" || continue
        if [[ -e $LAB_DIR/booted ]] && bash "$self" exec bash "$self" _is_ready 2>/dev/null; then
            trap - EXIT
            echo "$lab: up with nodes ${nodes[*]}; its folder is $LAB_DIR"
            return
        fi
    done
    die "the cluster did not start"
}

down() {
    local pid path
    [[ -f $LAB_DIR/cgroups ]] || return 0
    if pid=$(lab_pid); then kill -KILL "$pid"; fi
    for _ in {1..200}; do
        local busy=
        while read -r path _; do
            [[ -d $path ]] || continue
            # Suspended jobs are frozen, and on cgroup v1 a frozen process cannot die.
            find "$path" -name freezer.state -exec sh -c 'echo THAWED >"$1"' sh {} \; 2>/dev/null || true
            find "$path" -depth -type d -delete 2>/dev/null || busy=$path
        done <"$LAB_DIR/cgroups"
        [[ $busy ]] || { rm -rf --one-file-system "$LAB_DIR"; return; }
        sleep 0.1
    done
    die "$busy is still in use"
}

main() {
    local pid
    ((EUID == 0)) || die "run as root"
    case ${1:-} in
        up | down) "$1" ;;
        exec)
            shift
            pid=$(lab_pid) || die "the lab is not up"
            join_cgroups
            exec nsenter -t "$pid" -n -m -p -u -i -C --wdns="$PWD" -- "$@" ;;
        _start) exec unshare --net --mount --pid --uts --ipc --mount-proc --kill-child bash "$self" _enter ;;
        _enter)  # unshare stays outside: on cgroup v2, the lab's root must be free of processes
            join_cgroups
            exec unshare --cgroup bash "$self" _init "$LAB_DIR" ;;
        _init) (($$ == 1)) && init ;;
        _is_ready) is_ready ;;
        _node) boot_node "$2" ;;
        *) die "usage: $0 up | exec CMD... | down" ;;
    esac
}
