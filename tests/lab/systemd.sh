#!/usr/bin/env bash
# Makes systemd the init process of a lab host that host.sh has set up: systemd.sh <name>
# systemd sees none of the machine's own units, cgroups or devices, and cannot change the kernel's settings.
set -euo pipefail
name=$1
cd /run/lab

# The second half runs in the host's own cgroup namespace.
if [ "${2:-}" = inside ]; then
	umount --recursive --lazy /sys/fs/cgroup
	mount -o remount,bind,ro /sys
	mount -t cgroup2 cgroup2 /sys/fs/cgroup
	mount --bind -o ro /proc/sys /proc/sys
	exec env -i container=lab SYSTEMD_GENERATOR_PATH=/nonexistent SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/nonexistent \
		SYSTEMD_UNIT_PATH=/etc/systemd/system:/run/systemd/system:/run/systemd/transient:/run/lab/units \
		/lib/systemd/systemd --unit=multi-user.target
fi

mkdir -p opt log/journal dev units/multi-user.target.wants units/sockets.target.wants
mount --bind opt /opt
mount --bind log /var/log
mount -t tmpfs -o mode=755 tmpfs dev
mkdir dev/pts dev/shm
cp -a /dev/{null,zero,full,random,urandom,tty,fd,stdin,stdout,stderr} dev/
mount -t devpts -o newinstance devpts dev/pts
ln -s pts/ptmx dev/ptmx
mount --rbind dev /dev

unit() { printf '%s\n' "${@:2}" >"units/$1"; }

if [ ! -e installed ]; then
	rm -rf /etc/systemd/system /etc/fstab /etc/machine-id /etc/containers/containers.conf
	mkdir -p /etc/systemd/system /etc/containers
	tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
	echo "$name" >/etc/hostname
	# The machine may have etcd's package installed.
	sed -i '/^etcd:/d' /etc/passwd /etc/group /etc/shadow /etc/gshadow
	for target in sysinit sockets network network-online local-fs shutdown; do unit "$target.target" '[Unit]'; done
	unit basic.target '[Unit]' 'Wants=sockets.target systemd-journald.service' 'After=sockets.target'
	unit multi-user.target '[Unit]' 'Wants=basic.target' 'After=basic.target' 'AllowIsolate=yes'
	ln -s multi-user.target units/default.target
	unit systemd-journald.service '[Unit]' 'DefaultDependencies=no' 'Requires=systemd-journald.socket' \
		'After=systemd-journald.socket' '[Service]' 'Type=notify' 'StandardOutput=null' \
		'Sockets=systemd-journald.socket' 'ExecStart=/lib/systemd/systemd-journald' 'ExecStartPost=journalctl --flush'
	printf '[Journal]\nStorage=persistent\nReadKMsg=no\nAudit=no\n' >/etc/systemd/journald.conf
	cp /lib/systemd/system/{systemd-journald.socket,podman.socket,podman.service,podman-restart.service} units/
	unit sshd.service '[Unit]' 'After=systemd-journald.service' '[Service]' 'KillMode=process' \
		'ExecStart=/usr/sbin/sshd -D -f /run/lab/sshd_config -E /run/lab/sshd.log'
	ln -s ../sshd.service units/multi-user.target.wants/
	unit docker.service '[Service]' 'Type=notify' 'Delegate=yes' 'KillMode=process' "Environment=\"PATH=$PATH\"" \
		"ExecStart=$(command -v dockerd) --config-file /run/lab/docker.json --bridge=none --iptables=false \\" \
		'  --ip-forward=false --ip-masq=false --storage-driver=overlay2 --exec-opt native.cgroupdriver=cgroupfs' \
		'[Install]' 'WantedBy=multi-user.target'
	printf '%s\n' '[containers]' 'cgroups = "disabled"' 'pids_limit = 0' 'log_driver = "k8s-file"' 'default_ulimits = []' \
		'default_sysctls = []' \
		'[engine]' 'cgroup_manager = "cgroupfs"' 'runtime = "crun"' 'events_logger = "file"' \
		'events_logfile_path = "/run/lab/podman-events.log"' >/etc/containers/containers.conf
	printf '%s\n' '[storage]' 'driver = "overlay"' 'graphroot = "/var/lib/containers/storage"' \
		'runroot = "/run/containers/storage"' >/etc/containers/storage.conf
	touch installed
fi

cgroup=$(findmnt --noheadings --first-only --types cgroup2 --output TARGET)/flexkube-lab-$name-$RANDOM
mkdir "$cgroup"
echo 0 >"$cgroup/cgroup.procs"
exec unshare --cgroup --ipc bash /run/lab/systemd.sh "$name" inside
