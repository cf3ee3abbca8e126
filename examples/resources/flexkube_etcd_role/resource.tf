# The cluster needs auth_enabled = true, or nothing is enforced.
resource "flexkube_etcd_role" "app" {
  cluster = flexkube_etcd_cluster.main.access
  name    = "app"

  permission {
    prefix = "/app/"
    access = "readwrite"
  }
}
