# Runs a command on the host `first`, from which `ssh second COMMAND` reaches another. As on Debian,
# each resolves its own name to 127.0.1.1. Neither knows the other's, and both have Docker's bridge.
# Start it in an empty folder and in namespaces of its own, with which its processes end.
set -eu
if [ "$1" = --become ]; then
  hostname "$2"
  printf '127.0.0.1 localhost\n127.0.1.1 %s\n' "$2" >"hosts.$2"
  mount --bind "hosts.$2" /etc/hosts
  echo "hosts: files" >nsswitch.conf
  mount --bind nsswitch.conf /etc/nsswitch.conf
  ip link set dev lo up
  ip link add name docker0 type veth peer name container
  ip address add 172.17.0.1/16 dev docker0
  ip link set dev docker0 up
  ip link set dev container up
  exit
fi

unshare --net --uts --mount sleep infinity &
second=$!
until [ "$(cat /proc/$second/comm)" = sleep ]; do sleep 0.05; done
mkdir bin
cat >bin/ssh <<END
#!/bin/sh
while [ "\$1" != second ]; do shift; done
shift
exec nsenter --target $second --net --uts --mount --wd="$PWD" sh -c "\$*"
END
chmod +x bin/ssh
export PATH=$PWD/bin:$PATH

bash "$0" --become first
ssh second bash "$0" --become second
ip link add name here type veth peer name there netns $second
ip address add 10.0.0.1/24 dev here
ip link set dev here up
ssh second "ip address add 10.0.0.2/24 dev there && ip link set dev there up"
"$@"
