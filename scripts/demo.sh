#!/usr/bin/env bash
# Runs examples/local on this machine's Docker, or takes it down again: demo.sh up|down
# ETCD_IMAGE names another image to try first, such as a mirror's.
set -euo pipefail
cd "$(dirname "$0")/.."

example=examples/local
official=${ETCD_IMAGE:-gcr.io/etcd-development/etcd:v3.5.33}
fallback=flexkube-demo/etcd
terraform=$(command -v terraform || command -v tofu)
tf() { "$terraform" -chdir="$example" "$@"; }

# etcdctl from the members' own image, with the client's credentials.
etcdctl() {
  docker run --rm --network host --user "$(id -u)" -v "$PWD/$example/client:/client:ro,z" --entrypoint etcdctl "$image" \
    --endpoints "$endpoints" --cacert /client/ca_certificate --cert /client/certificate --key /client/key "$@"
}

# Docker may have been installed a moment ago, and a new group takes a new login.
reach_docker() {
  docker info >/dev/null 2>&1 && return 0
  local socket=/var/run/docker.sock
  if [ -S "$socket" ] && [ ! -w "$socket" ] && [ -z "${DOCKER_HOST:-}" ] && command -v sudo >/dev/null; then
    echo "You may not use Docker yet, so sudo runs this as you, in Docker's group."
    exec sudo --preserve-env setpriv --reuid "$(id -u)" --regid "$(id -g)" --groups "$(id -G | tr ' ' ,),$(stat -Lc %g "$socket")" \
      env "PATH=$PATH" "HOME=$HOME" "DOCKER_HOST=unix://$socket" scripts/demo.sh "$1"
  fi
  echo "Docker does not answer. Start it, and add yourself to the docker group." >&2
  exit 1
}

up() {
  image=$official
  if ! docker image inspect "$image" >/dev/null 2>&1 && ! timeout 120 docker pull "$image"; then
    echo "The official image cannot be pulled, so one is built from Debian's etcd."
    scripts/tools.sh etcd trixie
    image=$(scripts/etcd-image.sh trixie "$fallback")
  fi
  echo "image = \"$image\"" >"$example/demo.auto.tfvars"
  target/debug/terraform-provider-flexkube install
  # Each build has another checksum.
  rm -f "$example/.terraform.lock.hcl"
  tf init -input=false
  tf apply -input=false -auto-approve

  (umask 077 && mkdir -p "$example/client" && for part in ca_certificate certificate key; do
    tf output -raw "$part" >"$example/client/$part"
  done)
  endpoints=$(tf output -raw endpoints)
  etcdctl put greeting "hello from etcd"
  etcdctl get greeting
  target/debug/terraform-provider-flexkube status --state "$example/terraform.tfstate"
  cat <<EOF

Three members are serving. To connect:

  etcdctl --endpoints $endpoints \\
    --cacert $example/client/ca_certificate --cert $example/client/certificate --key $example/client/key get greeting

Edit $example/main.tf and run "$terraform -chdir=$example apply". "make demo-down" removes the cluster.
EOF
}

down() {
  if [ -s "$example/terraform.tfstate" ]; then tf destroy -input=false -auto-approve; fi
  docker images -q "$fallback" | xargs -r docker rmi
  rm -rf "$example"/{client,demo.auto.tfvars,.terraform,.terraform.lock.hcl,terraform.tfstate,terraform.tfstate.backup}
  echo "The members and their data are gone. The provider stays in ~/.terraform.d/plugins, and a note of the destroy in /etc/flexkube."
}

case ${1:-} in
  up) reach_docker up; up ;;
  down) reach_docker down; down ;;
  *) echo "usage: $0 up|down" >&2; exit 2 ;;
esac
