#!/usr/bin/env bash
# Writes a release's SHA256SUMS: checksums.sh <directory> <version>
# If GPG_PRIVATE_KEY has an armored key, it also signs that file, as the registries require. GPG_PASSPHRASE unlocks the key.
set -euo pipefail

cd "$1"
prefix=terraform-provider-flexkube_$2
if command -v sha256sum >/dev/null; then sum=(sha256sum); else sum=(shasum -a 256); fi
"${sum[@]}" "$prefix"_*.zip "${prefix}_manifest.json" >"${prefix}_SHA256SUMS"
rm -f "${prefix}_SHA256SUMS.sig"
[ -n "${GPG_PRIVATE_KEY:-}" ] || exit 0

GNUPGHOME=$(mktemp -d)
export GNUPGHOME
trap 'gpgconf --kill gpg-agent; rm -rf "$GNUPGHOME"' EXIT
gpg --quiet --batch --import <<<"$GPG_PRIVATE_KEY"
gpg --quiet --batch --pinentry-mode loopback --passphrase-fd 0 --detach-sign "${prefix}_SHA256SUMS" <<<"${GPG_PASSPHRASE:-}"
