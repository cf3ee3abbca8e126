#!/usr/bin/env bash
# Imports Debian's etcd as an image shaped like the official one, and prints its name: etcd-image.sh <suite> <repository>
set -euo pipefail

dir=$(dirname "$0")/../.tools/etcd/$1
image=$2:v$(cat "$dir/version")
tar -C "$dir/root" -c . |
  docker import -c 'ENV PATH=/usr/local/bin' -c 'CMD ["/usr/local/bin/etcd"]' - "$image" >/dev/null
echo "$image"
