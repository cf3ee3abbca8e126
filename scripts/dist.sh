#!/usr/bin/env bash
# Builds this machine's release into dist/. On Linux the binary is static.
set -euo pipefail
cd "$(dirname "$0")/.."

target=$(rustc --print host-tuple)
case $target in x86_64-*) arch=amd64 ;; aarch64-*) arch=arm64 ;; *) arch=${target%%-*} ;; esac
case $target in
  *-linux-*) os=linux flags=(-C target-feature=+crt-static) ;;
  *) os=darwin flags=(-C strip=symbols) ;;
esac
# Only the last link needs the flags, so the dependencies are those of any other release build.
cargo rustc --locked --release --bin terraform-provider-flexkube -- "${flags[@]}"
scripts/package.sh target/release/terraform-provider-flexkube "${os}_$arch" dist
ls dist
