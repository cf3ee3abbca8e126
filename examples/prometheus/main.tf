# etcd with metrics for Prometheus. Write the targets beside prometheus.yml after each apply. Prometheus rereads them:
#
#   terraform output -raw targets > /etc/prometheus/etcd-targets.json

terraform {
  required_providers {
    flexkube = { source = "terraform.local/flexkube/flexkube" }
  }
}

variable "hosts" {
  type = list(string)
}

resource "flexkube_etcd_cluster" "main" {
  runtime = "systemd"
  size    = 3
  hosts   = var.hosts

  # This port needs no certificate, and gives no access to keys. Open it to Prometheus only.
  metrics_port = 2381
}

output "targets" {
  value = jsonencode([{
    targets = flexkube_etcd_cluster.main.metrics_endpoints
    labels  = { cluster = "main" }
  }])
}
