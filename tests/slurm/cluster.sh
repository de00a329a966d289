#!/usr/bin/env bash
# Runs a command beside a one-node SLURM: `cluster.sh COMMAND...`, as root.
#
# The cluster has namespaces of its own. So it sees no network but loopback, disturbs no SLURM that
# this machine belongs to, and all its processes end with the command.
set -euo pipefail

if [ $$ != 1 ]; then
    home=$(mktemp -d)
    trap 'rm -rf "$home"' EXIT
    SLURM_CONF=$home/slurm.conf setpriv --pdeathsig KILL \
        unshare --net --uts --pid --fork --kill-child --mount-proc "$0" "$@"
    exit
fi

home=$(dirname "$SLURM_CONF")
chmod 755 "$home"
ip link set lo up
ip address add 127.0.0.2/8 dev lo # With 127.0.0.1 alone, glibc resolves nothing for SLURM.
hostname localhost
mkdir "$home/state" "$home/spool"

# The node claims more than it has: 32 cores, and two null devices as its GPUs.
for gpu in 0 1; do mknod "$home/gpu$gpu" c 1 3; done
echo "Name=gpu File=$home/gpu[0-1] Flags=nvidia_gpu_env" > "$home/gres.conf"
cat > "$SLURM_CONF" <<CONF
ClusterName=seglab
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$home/munge.socket,cred_expire=5
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
SlurmctldLogFile=$home/slurmctld.log
SlurmdLogFile=$home/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=32 RealMemory=16000 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
CONF

mungekey --create --keyfile "$home/munge.key"
munged --force --key-file "$home/munge.key" --socket "$home/munge.socket" \
    --pid-file "$home/munge.pid" --log-file "$home/munge.log" --seed-file "$home/munge.seed"
slurmctld
slurmd
for _ in $(seq 60); do
    if [ "$(sinfo --noheader --format=%T)" = idle ]; then
        "$@"
        exit
    fi
    sleep 0.5
done
tail "$home"/*.log >&2
exit 1
