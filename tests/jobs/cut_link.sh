# On the hosts of two_hosts.sh: runs a rank on each, cuts the link between them once both are running,
# and prints their exit statuses. Takes Python and the job's script.
set -eu
export MASTER_ADDR=10.0.0.1 MASTER_PORT=29500 WORLD_SIZE=2 FUSER_TIMEOUT=15
exec 3< <(RANK=0 "$@" runs 0 || echo status $?)
exec 4< <(RANK=1 ssh second "$@" runs 0 || echo status $?)
read -r <&3
read -r <&4
ip link set dev here down
cat <&3
cat <&4
