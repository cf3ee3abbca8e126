#!/usr/bin/env bash
# Installs what a job lacks, and says so first: tools.sh build|demo|test|dist|etcd <Debian suite>
# System packages come from apt; everything else goes into .tools/.
set -euo pipefail

tools=$(cd "$(dirname "$0")/.." && pwd)/.tools
mkdir -p "$tools/bin"
PATH=$tools/bin:$PATH:/usr/sbin:/sbin

have() { command -v "$1" >/dev/null; }
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }
give_up() { echo "Please install $*, then run this again." >&2; exit 1; }

# Each argument is "<program or absolute path>=<package>".
packages() {
  local need missing=()
  for need; do
    have "${need%=*}" || [ -e "${need%=*}" ] || missing+=("${need#*=}")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  have apt-get || give_up "the equivalents of Debian's ${missing[*]}"
  echo "Installing with apt: ${missing[*]}"
  # One unrelated source that fails must not stop the install.
  as_root apt-get update -qq || true
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

release_url() {
  local arch
  arch=$(dpkg --print-architecture)
  case $1 in
    terraform) echo "https://releases.hashicorp.com/terraform/1.11.4/terraform_1.11.4_linux_$arch.zip" ;;
    tofu) echo "https://github.com/opentofu/opentofu/releases/download/v1.11.5/tofu_1.11.5_linux_$arch.tar.gz" ;;
    weed) echo "https://github.com/seaweedfs/seaweedfs/releases/download/4.18/linux_$arch.tar.gz" ;;
    prometheus) echo "https://github.com/prometheus/prometheus/releases/download/v2.34.0/prometheus-2.34.0.linux-$arch.tar.gz" ;;
    kube-apiserver) echo "https://dl.k8s.io/release/v1.34.3/bin/linux/$arch/kube-apiserver" ;;
    actionlint) echo "https://github.com/rhysd/actionlint/releases/download/v1.7.7/actionlint_1.7.7_linux_$arch.tar.gz" ;;
  esac
}

# A program that Debian does not package: from conda-forge where micromamba is at hand, else from its makers.
program() {
  local name=$1 package=$2 url
  have "$name" && return 0
  echo "Installing $package into $tools"
  if have micromamba; then
    micromamba create -q -y -p "$tools/$package" -c conda-forge "$package" >/dev/null
    ln -sf "../$package/bin/$name" "$tools/bin/$name"
    return 0
  fi
  have dpkg || give_up "$package"
  packages curl=curl unzip=unzip /etc/ssl/certs/ca-certificates.crt=ca-certificates
  url=$(release_url "$name")
  curl -fsSL -o "$tools/download" "$url" || give_up "$package"
  case $url in
    *.zip) unzip -qo "$tools/download" "$name" -d "$tools/bin" ;;
    *.tar.gz) tar -xzf "$tools/download" -C "$tools/bin" --no-anchored --transform 's|.*/||' "$name" ;;
    *) install "$tools/download" "$tools/bin/$name" ;;
  esac
  rm "$tools/download"
}

# Another release of Terraform, under a name of its own: terraform_release <name> <version>
terraform_release() {
  local dir=$tools/terraform-$2
  [ -x "$tools/bin/$1" ] && return 0
  echo "Installing Terraform $2 into $tools"
  if have micromamba; then
    micromamba create -q -y -p "$dir" -c conda-forge "terraform=$2" >/dev/null
  else
    curl -fsSL -o "$dir.zip" "https://releases.hashicorp.com/terraform/$2/terraform_$2_linux_$(dpkg --print-architecture).zip" ||
      give_up micromamba
    mkdir -p "$dir/bin"
    unzip -qo "$dir.zip" terraform -d "$dir/bin"
  fi
  ln -sf "$dir/bin/terraform" "$tools/bin/$1"
}

# HashiCorp's tls provider, whose certificates the tests use.
tls_provider() {
  [ -e "$tools/tls/terraform-provider-tls" ] && return 0
  local from=$tools/terraform-provider-tls version=4.1.0
  echo "Installing Terraform's tls provider into $tools"
  if have micromamba; then
    micromamba create -q -y -p "$from" -c conda-forge terraform-provider-tls >/dev/null
  else
    packages unzip=unzip
    curl -fsSL -o "$from.zip" "https://releases.hashicorp.com/terraform-provider-tls/$version/terraform-provider-tls_${version}_linux_$(dpkg --print-architecture).zip" ||
      give_up micromamba
    unzip -qo "$from.zip" -d "$from"
  fi
  mkdir -p "$tools/tls"
  find "$from" -type f -name 'terraform-provider-tls*' -perm -u+x -exec ln -sf {} "$tools/tls/terraform-provider-tls" \;
}

# Patroni, as a real client of etcd's JSON gateway.
patroni() {
  [ -x "$tools/patroni/bin/patronictl" ] && return 0
  echo "Installing Patroni into $tools"
  python3 -c 'import ensurepip' 2>/dev/null || packages /usr/share/doc/python3-venv=python3-venv
  python3 -m venv "$tools/patroni"
  "$tools/patroni/bin/pip" install -q 'patroni[etcd3,psycopg2-binary]==4.1.*'
}

debian_mirror() {
  local templates=/usr/share/python-apt/templates/Debian.info mirror
  # shellcheck disable=SC2016 # apt expands this, not the shell
  mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)}
  if [ -z "$mirror" ]; then
    packages "$templates=python-apt-common" >&2
    mirror=$(sed -n 's/^BaseURI: \(.*\/debian\/\)$/\1/p' "$templates" | sed -n 1p)
  fi
  echo "$mirror"
}

# Unpacks packages of a Debian suite into an emptied directory, below files/: unpack <directory> <suite> <package>...
unpack() {
  local dir=$1 suite=$2 keyring=/usr/share/keyrings/debian-archive-keyring.gpg
  shift 2
  echo "Unpacking $* from Debian $suite into $dir"
  packages "$keyring=debian-archive-keyring"
  rm -rf "$dir"
  mkdir -p "$dir/apt/lists/partial"
  echo "deb [signed-by=$keyring] $(debian_mirror) $suite main" >"$dir/apt/sources.list"
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$dir/apt/sources.list" -o Dir::Etc::SourceParts=/dev/null
    -o "Dir::State::Lists=$dir/apt/lists" -o "Dir::Cache=$dir/apt" -o Acquire::Languages=none
    -o "APT::Sandbox::User=$(id -un)" -o Dir::State::status=/dev/null)
  "${apt[@]}" update
  (cd "$dir/apt" && "${apt[@]}" download "$@")
  for deb in "$dir"/apt/*.deb; do dpkg -x "$deb" "$dir/files"; done
  rm -rf "$dir/apt"
}

# Lays out one suite's etcd like the official image: .tools/etcd/<suite>/{root/,version}
etcd() {
  local dir=$tools/etcd/$1
  [ -s "$dir/version" ] && return 0
  have apt-get || give_up "an etcd image that Docker can pull"
  unpack "$dir" "$1" etcd-server etcd-client
  mkdir -p "$dir/root/usr/local/bin"
  mv "$dir"/files/usr/bin/etcd* "$dir/root/usr/local/bin/"
  ldd "$dir"/root/usr/local/bin/* | grep -oE '\s/\S+' | sort -u | while read -r library; do
    cp -L --parents "$library" "$dir/root"
  done
  rm -rf "$dir/files"
  "$dir/root/usr/local/bin/etcd" --version | sed -n 's/^etcd Version: //p' >"$dir/version"
}

# Packs one suite's etcd like a release, below the path that it has on a mirror: .tools/etcd/releases/v<version>/
etcd_release() {
  local version name dir
  version=$(cat "$tools/etcd/$1/version")
  name=etcd-v$version-linux-$(dpkg --print-architecture)
  dir=$tools/etcd/releases/v$version
  [ -s "$dir/SHA256SUMS" ] && return 0
  mkdir -p "$dir"
  tar -C "$tools/etcd/$1/root/usr/local" --transform "s/^bin/$name/" -c bin | gzip -1 >"$dir/$name.tar.gz"
  (cd "$dir" && sha256sum "$name.tar.gz" >SHA256SUMS)
}

# A recent Docker for the lab, beside the machine's own: .tools/docker/{bin/,version}
recent_docker() {
  local dir=$tools/docker
  [ -s "$dir/version" ] && return 0
  have apt-get || give_up "Debian or Ubuntu, for the lab"
  unpack "$dir" forky docker.io containerd
  mkdir "$dir/bin"
  find "$dir/files" -type f \( -name dockerd -o -name docker-proxy -o -name 'containerd*' \) -perm -u+x -exec mv {} "$dir/bin/" \;
  rm -rf "$dir/files"
  "$dir/bin/dockerd" --version >"$dir/version"
}

# conda-forge's Prometheus lacks promtool, and installing Debian's would start a service.
promtool() {
  [ -x "$tools/bin/promtool" ] && return 0
  unpack "$tools/promtool" bookworm prometheus
  mv "$tools/promtool/files/usr/bin/promtool" "$tools/bin/"
  rm -rf "$tools/promtool"
}

build() {
  have cargo || give_up "Rust 1.95 or later"
  packages cc=build-essential make=make protoc=protobuf-compiler
  local include
  include=$(dirname "$(command -v protoc)")/../include
  packages "$include/google/protobuf/descriptor.proto=libprotobuf-dev"
}

docker_engine() {
  packages dockerd=docker.io
  # Newer Debian splits the client from the daemon.
  packages docker=docker-cli
}

case ${1:-} in
  build) build ;;
  dist) build && packages zip=zip ;;
  demo)
    build
    have docker || docker_engine
    have tofu || program terraform terraform
    ;;
  test)
    build
    docker_engine
    packages sshd=openssh-server ssh=openssh-client ip=iproute2 nft=nftables openssl=openssl git=git zip=zip curl=curl \
      shellcheck=shellcheck docker-registry=docker-registry htpasswd=apache2-utils faketime=faketime \
      /lib/systemd/systemd=systemd podman=podman crun=crun sudo=sudo tcsh=tcsh rootlesskit=rootlesskit \
      slirp4netns=slirp4netns newuidmap=uidmap iptables=iptables strace=strace unzip=unzip age=age gpg=gpg gpg-agent=gpg-agent
    program terraform terraform
    terraform_release terraform-oldest 0.12.31
    terraform_release terraform-newest 1.15.5
    program tofu opentofu
    program weed seaweedfs
    program actionlint actionlint
    program prometheus prometheus
    program kube-apiserver kubernetes-server
    promtool
    patroni
    tls_provider
    recent_docker
    for suite in bookworm trixie forky; do
      etcd "$suite"
      etcd_release "$suite"
    done
    ;;
  etcd) etcd "$2" ;;
  *) echo "usage: $0 build|demo|test|dist|etcd <Debian suite>" >&2; exit 2 ;;
esac
