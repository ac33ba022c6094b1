# Starts Slurm on the hosts of two_hosts.sh, and runs a command. Takes the folder into which Debian's
# packages were unpacked, and then the command.
set -eu
usr=$1/usr
shift
plugins=$(echo "$usr"/lib/*/slurm-wlm)
export PATH=$usr/bin:$PATH LD_LIBRARY_PATH=$plugins:${plugins%/*} SLURM_CONF=$PWD/slurm.conf
mkdir state spool.first spool.second
cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=first(10.0.0.1)
PluginDir=$plugins
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool.%n
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.%n.pid
NodeName=first NodeAddr=10.0.0.1 CPUs=2
NodeName=second NodeAddr=10.0.0.2 CPUs=2
PartitionName=all Nodes=ALL Default=YES
END
"$usr/sbin/mungekey" --keyfile munge.key
cat >node.sh <<END
mount -t tmpfs run /run
mkdir /run/munge
$usr/sbin/munged --force --key-file $PWD/munge.key --seed-file /run/seed --log-file /run/log
if [ \$(hostname) = first ]; then $usr/sbin/slurmctld-wlm -L $PWD/slurmctld.log; fi
$usr/sbin/slurmd-wlm -d $usr/sbin/slurmstepd-wlm -L $PWD/slurmd.%n.log
END
sh -e node.sh >>daemons.log 2>&1
ssh second sh -e node.sh >>daemons.log 2>&1
until [ "$(sinfo --noheader --responding --states idle --format %D)" = 2 ]; do sleep 0.1; done
"$@"
