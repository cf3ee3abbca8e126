# etcd for a Kubernetes control plane. On each API server's host, write the three files and add the flags:
#
#   terraform output -raw ca_certificate     > /etc/kubernetes/pki/etcd/ca.crt
#   terraform output -raw client_certificate > /etc/kubernetes/pki/apiserver-etcd-client.crt
#   terraform output -raw client_key         > /etc/kubernetes/pki/apiserver-etcd-client.key
#   terraform output -raw kube_apiserver_flags

terraform {
  required_providers {
    flexkube = { source = "terraform.local/flexkube/flexkube" }
  }
}

variable "hosts" {
  type = list(string)
}

variable "pki_directory" {
  description = "Where the API servers have their certificates."
  default     = "/etc/kubernetes/pki"
}

resource "flexkube_etcd_cluster" "main" {
  runtime = "systemd"
  size    = 3
  hosts   = var.hosts

  extra_args = {
    quota-backend-bytes = "8GiB"
    # The API server compacts the history itself.
    auto-compaction-retention = null
  }
}

resource "flexkube_etcd_certificate" "api_server" {
  cluster     = flexkube_etcd_cluster.main.access
  common_name = "kube-apiserver"
}

output "ca_certificate" {
  value = flexkube_etcd_certificate.api_server.ca_certificate
}

output "client_certificate" {
  value = flexkube_etcd_certificate.api_server.certificate
}

output "client_key" {
  value     = flexkube_etcd_certificate.api_server.key
  sensitive = true
}

output "kube_apiserver_flags" {
  value = join(" ", [
    "--etcd-servers=${join(",", flexkube_etcd_cluster.main.endpoints)}",
    "--etcd-cafile=${var.pki_directory}/etcd/ca.crt",
    "--etcd-certfile=${var.pki_directory}/apiserver-etcd-client.crt",
    "--etcd-keyfile=${var.pki_directory}/apiserver-etcd-client.key",
  ])
}
