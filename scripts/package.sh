#!/usr/bin/env bash
# Zips a binary as the registry wants, and renews the manifest and checksums: package.sh <binary> <os>_<arch> <directory>
set -euo pipefail

scripts=$(cd "$(dirname "$0")" && pwd)
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' "$scripts/../Cargo.toml")
name=terraform-provider-flexkube
staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT
install -m 755 "$1" "$staging/${name}_v$version"
mkdir -p "$3"
cd "$3"
rm -f "${name}_${version}_$2.zip"
zip -qj "${name}_${version}_$2.zip" "$staging/${name}_v$version"
echo '{"version": 1, "metadata": {"protocol_versions": ["5.0"]}}' >"${name}_${version}_manifest.json"
"$scripts/checksums.sh" . "$version"
