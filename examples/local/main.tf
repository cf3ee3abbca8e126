terraform {
  required_providers {
    flexkube = { source = "terraform.local/flexkube/flexkube" }
  }
}

variable "image" {
  description = "An etcd image. Default: the official one."
  type        = string
  default     = null
}

# Three members on the local Docker, each on ports of its own.
resource "flexkube_etcd_cluster" "main" {
  name          = "demo"
  size          = 3
  hosts         = ["127.0.0.1"]
  anti_affinity = false
  image         = var.image
  purge_data    = true
}

output "endpoints" {
  value = join(",", flexkube_etcd_cluster.main.endpoints)
}

output "ca_certificate" {
  value     = flexkube_etcd_cluster.main.client_credentials.ca_certificate
  sensitive = true
}

output "certificate" {
  value     = flexkube_etcd_cluster.main.client_credentials.certificate
  sensitive = true
}

output "key" {
  value     = flexkube_etcd_cluster.main.client_credentials.key
  sensitive = true
}
