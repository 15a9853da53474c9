#!/bin/bash
# A private Slurm on this machine, for trying jobs and for the tests. Needs root and Debian's or
# Ubuntu's slurmctld, slurmd, slurm-client, munge and iproute2.
#
#   slurm/local-cluster.sh start DIR   then: export PATH=DIR/bin:$PATH
#   slurm/local-cluster.sh stop DIR
#
# It lives in its own network namespace, so its jobs have no internet, like many compute nodes.
# Each partition has two nodes. `urgent` preempts `main` at once and `polite` after a grace time.
# `lean` gives little memory unless asked. `gpu` has two make-believe GPUs on each node.
set -euo pipefail

usage() { sed -n '2,10s/^# \?//p' "$0" >&2; exit 2; }
[ $# -ge 2 ] || usage
mkdir -p "$2"
dir=$(realpath "$2")
PATH=/usr/sbin:/usr/bin:/sbin:/bin
export SLURM_CONF=$dir/slurm.conf

write_config() {
    local node="CPUs=2 RealMemory=32000 NodeHostname=localhost NodeAddr=127.0.0.1"
    for n in 0 1; do mknod "$dir/card$n" c 1 3; done # Slurm wants a device file for each GPU.
    echo "NodeName=gpu[1-2] Name=gpu Type=a100 File=$dir/card[0-1]" >"$dir/gres.conf"
    cat >"$SLURM_CONF" <<CONFIG
ClusterName=private
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$dir/munge.socket,cred_expire=10
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool-%n
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd-%n.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdLogFile=$dir/slurmd-%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=16000
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
KillWait=30
SlurmdTimeout=20
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherParams=OverMemoryKill
JobAcctGatherFrequency=2
NodeName=node1 Port=17001 $node
NodeName=node2 Port=17002 $node
NodeName=gpu1 Port=17003 $node Gres=gpu:a100:2
NodeName=gpu2 Port=17004 $node Gres=gpu:a100:2
PartitionName=main Nodes=node[1-2] Default=YES PriorityTier=1
PartitionName=polite Nodes=node[1-2] PriorityTier=1 GraceTime=30
PartitionName=lean Nodes=node[1-2] PriorityTier=1 DefMemPerCPU=256
PartitionName=urgent Nodes=node[1-2] PriorityTier=2
PartitionName=gpu Nodes=gpu[1-2] PriorityTier=1
CONFIG
}

start() {
    for program in slurmctld slurmd sbatch munged ip; do
        command -v $program >/dev/null || { echo "$program is not installed." >&2; exit 2; }
    done
    [ "$(id -u)" = 0 ] || { echo "Starting Slurm needs root." >&2; exit 2; }
    [ -z "$(ls -A "$dir")" ] || { echo "$dir is not empty. Choose a new folder." >&2; exit 2; }
    mkdir "$dir"/{bin,state}
    write_config

    # This process only keeps the namespace alive. The wrappers in bin/ enter it.
    setsid unshare --net sleep infinity </dev/null >/dev/null 2>&1 &
    local keeper=$!
    while [ "$(readlink /proc/$keeper/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.05; done
    echo $keeper >"$dir/keeper.pid"
    readlink /proc/$keeper/ns/net >"$dir/namespace"
    trap stop EXIT
    local enter="nsenter --net=/proc/$keeper/ns/net"
    for program in sbatch scancel scontrol sinfo squeue srun slurmd; do
        printf '#!/bin/bash\nSLURM_CONF=%q exec %s %s "$@"\n' \
            "$SLURM_CONF" "$enter" "$(command -v $program)" >"$dir/bin/$program"
        chmod +x "$dir/bin/$program"
    done

    $enter ip link set lo up
    $enter ip address add 127.0.0.2/8 dev lo  # With 127.0.0.1 alone, names do not resolve.
    (umask 077 && head -c 1024 /dev/urandom >"$dir/munge.key")
    $enter munged --force --key-file="$dir/munge.key" --socket="$dir/munge.socket" \
        --pid-file="$dir/munged.pid" --log-file="$dir/munged.log" --seed-file="$dir/munge.seed" \
        2>/dev/null
    $enter slurmctld -c
    for node in node1 node2 gpu1 gpu2; do "$dir/bin/slurmd" -N $node; done
    for _ in $(seq 150); do
        if [ "$("$dir/bin/sinfo" -h -p main,gpu -t idle -o %D)" = 4 ]; then
            printf 'Slurm is up. To use it: export PATH=%q:$PATH\n' "$dir/bin"
            trap - EXIT
            return
        fi
        sleep 0.2
    done
    echo "Slurm did not start. See the logs in $dir." >&2
    exit 1
}

# Ends everything inside the namespace, and nothing outside it.
stop() {
    local namespace
    namespace=$(cat "$dir/namespace")
    [ "$(readlink "/proc/$(cat "$dir/keeper.pid")/ns/net")" = "$namespace" ] || return 0
    for process in /proc/[0-9]*; do
        if [ "$(readlink "$process/ns/net" 2>/dev/null)" = "$namespace" ]; then
            kill -KILL "${process#/proc/}" 2>/dev/null || true
        fi
    done
}

case $1 in
    start | stop) $1 ;;
    *) usage ;;
esac
