#!/bin/bash
# A throw-away Slurm cluster with the nodes n1 and n2, on cgroup v1 or v2. Needs root.
#
#   slurm-lab.sh up | exec CMD... | down
#
# LAB_CONF   slurm.conf lines for `up`; they override the ones below
# LAB_SLURM  the prefix of another Slurm build (configured with --enable-multiple-slurmd)
#
# See scheduler-lab.sh for the rest. On cgroup v2 the caller's cgroup must hand its children the
# cpuset, cpu, memory and pids controllers.
lab=slurm-lab
nodes=(n1 n2)
programs=(slurmctld slurmd sbatch munged)
packages=(slurmctld slurmd slurm-client munge)
source "$(dirname "$0")/scheduler-lab.sh"
PATH=${LAB_SLURM:+$LAB_SLURM/bin:$LAB_SLURM/sbin:}$PATH

write_config() {
    local hardware
    hardware=$(slurmd -C | grep -o 'CPUs=.*ThreadsPerCore=[0-9]*')
    mkdir -p /etc/slurm "$LAB_DIR/state"
    {
        if is_cgroup2; then printf '%s\n' CgroupPlugin=cgroup/v2 IgnoreSystemd=yes; else echo CgroupPlugin=cgroup/v1; fi
        printf '%s\n' ConstrainCores=yes ConstrainRAMSpace=yes
    } >/etc/slurm/cgroup.conf
    cat >/etc/slurm/slurm.conf <<CONF
ClusterName=lab
SlurmctldHost=head(127.0.0.1)
SlurmUser=root
MailProg=/bin/true
StateSaveLocation=$LAB_DIR/state
SlurmdSpoolDir=$LAB_DIR/spool-%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd-%n.pid
SlurmctldLogFile=$LAB_DIR/slurmctld.log
SlurmdLogFile=$LAB_DIR/slurmd-%n.log
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
JobAcctGatherType=jobacct_gather/linux
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=256
MaxJobCount=50000
NodeName=n[1-2] NodeAddr=127.0.0.1 Port=[17001-17002] $hardware RealMemory=1536
PartitionName=main Nodes=ALL Default=YES
PartitionName=spare Nodes=ALL
${LAB_CONF:-}
CONF
}

boot() {
    local node
    write_config
    mkdir /run/munge
    mungekey --create --keyfile /run/munge/key
    munged --key-file /run/munge/key --log-file /run/munge/log --seed-file /run/munge/seed
    slurmctld
    for node in "${nodes[@]}"; do
        slurmd -N "$node"
        start_sshd "$node"
    done
}

is_ready() { [[ $(sinfo -h -p main -t idle -o %D:%t) == 2:idle ]]; }

main "$@"
