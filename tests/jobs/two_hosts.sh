# In a network namespace of its own: makes a second one, runs a rank in each, cuts the link between
# them once both are running, and prints their exit statuses. Takes Python and the job's script.
set -eu
unshare --net --uts sleep 110 >/dev/null 2>&1 &
other=$!
trap 'kill $other' EXIT
until [ "$(readlink /proc/$other/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.1; done
there() { nsenter --target $other --net --uts "$@"; }

ip link add name here type veth peer name there netns $other
ip address add 10.0.0.1/24 dev here
ip link set dev here up
ip link set lo up
there ip address add 10.0.0.2/24 dev there
there ip link set dev there up
there ip link set lo up
there hostname second

export MASTER_ADDR=10.0.0.1 MASTER_PORT=29500 WORLD_SIZE=2 FUSER_TIMEOUT=15
exec 3< <(RANK=0 GLOO_SOCKET_IFNAME=here "$@" runs 0 || echo $?)
exec 4< <(RANK=1 GLOO_SOCKET_IFNAME=there there "$@" runs 0 || echo $?)
read -r <&3
read -r <&4
ip link set dev here down
cat <&3
cat <&4
