#!/usr/bin/env bash
# The init process of one lab host, run in new network, mount, PID and UTS namespaces:
#   host.sh <directory> <name> [systemd]
# Everything that the host writes stays under its directory, so running this again is a reboot.
set -euo pipefail
dir=$1 name=$2

hostname "$name"
mkdir -p "$dir"/{etc,etc.work,lib,root,home}
cp "$(dirname "$0")/systemd.sh" "$dir"
mount -t overlay overlay -o "lowerdir=/etc,upperdir=$dir/etc,workdir=$dir/etc.work" /etc
mount --bind "$dir/lib" /var/lib
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /mnt
mkdir /run/sshd /run/lab
# The directory may lie under one of those that are hidden next.
mount --bind "$dir" /run/lab
mount --bind /run/lab/root /root
mount --bind /run/lab/home /home
cd /run/lab
rm -rf /etc/nologin /etc/docker/daemon.json
ip link set lo up

echo '{}' >docker.json
[ "${3:-}" != systemd ] || exec ./systemd.sh "$name"
/usr/sbin/sshd -f /run/lab/sshd_config -E /run/lab/sshd.log
start_docker() {
  dockerd --config-file docker.json --bridge=none --iptables=false --ip-forward=false --ip-masq=false \
    --storage-driver=overlay2 --cgroup-parent="/flexkube-lab-$name" --insecure-registry=10.77.0.0/24 \
    >>docker.log 2>&1 &
}
start_docker
trap start_docker USR1

# As init, reap orphans until the lab kills this host. A signal ends the wait early.
while true; do sleep 3600 & wait || true; done
