# etcd for Patroni, with auth on. On each PostgreSQL host, write the three files, and add the rest to patroni.yml:
#
#   terraform output -raw ca_certificate     > /etc/patroni/etcd-ca.crt
#   terraform output -raw client_certificate > /etc/patroni/etcd-client.crt
#   terraform output -raw client_key         > /etc/patroni/etcd-client.key
#   terraform output -raw patroni_yaml

terraform {
  required_providers {
    flexkube = { source = "terraform.local/flexkube/flexkube" }
  }
}

variable "hosts" {
  type = list(string)
}

variable "password" {
  type      = string
  sensitive = true
}

variable "config_directory" {
  description = "Where Patroni's hosts have the certificates."
  default     = "/etc/patroni"
}

resource "flexkube_etcd_cluster" "main" {
  runtime      = "systemd"
  size         = 3
  hosts        = var.hosts
  auth_enabled = true
}

resource "flexkube_etcd_role" "patroni" {
  cluster = flexkube_etcd_cluster.main.access
  name    = "patroni"

  # Patroni's default namespace.
  permission {
    prefix = "/service/"
    access = "readwrite"
  }
}

resource "flexkube_etcd_user" "patroni" {
  cluster  = flexkube_etcd_cluster.main.access
  name     = "patroni"
  password = var.password
  roles    = [flexkube_etcd_role.patroni.name]
}

# Patroni talks to etcd's JSON gateway. With auth on, the gateway refuses a certificate that has a CN.
resource "flexkube_etcd_certificate" "patroni" {
  cluster = flexkube_etcd_cluster.main.access
}

output "ca_certificate" {
  value = flexkube_etcd_certificate.patroni.ca_certificate
}

output "client_certificate" {
  value = flexkube_etcd_certificate.patroni.certificate
}

output "client_key" {
  value     = flexkube_etcd_certificate.patroni.key
  sensitive = true
}

output "patroni_yaml" {
  sensitive = true
  value = yamlencode({
    etcd3 = {
      hosts    = [for url in flexkube_etcd_cluster.main.endpoints : trimprefix(url, "https://")]
      protocol = "https"
      username = flexkube_etcd_user.patroni.name
      password = var.password
      cacert   = "${var.config_directory}/etcd-ca.crt"
      cert     = "${var.config_directory}/etcd-client.crt"
      key      = "${var.config_directory}/etcd-client.key"
    }
  })
}
