# By size: the provider picks the hosts, names the members and makes a CA.
resource "flexkube_etcd_cluster" "main" {
  size  = 3
  hosts = ["10.0.0.1", "10.0.0.2", "10.0.0.3", "10.0.0.4"]
  zones = { "10.0.0.1" = "a", "10.0.0.2" = "b", "10.0.0.3" = "c", "10.0.0.4" = "c" }

  version             = "3.5.33"
  auth_enabled        = true
  extra_args          = { quota-backend-bytes = "8GiB" }
  deletion_protection = true
}

# Member by member.
resource "flexkube_etcd_cluster" "events" {
  name = "events"

  ssh {
    user = "deploy"
  }

  dynamic "member" {
    for_each = { e1 = "10.0.1.1", e2 = "10.0.1.2", e3 = "10.0.1.3" }

    content {
      name         = member.key
      peer_address = member.value
      data_dir     = "/mnt/nvme/etcd"
    }
  }
}
