# It logs in with a certificate that has the CN app. The cluster needs auth_enabled = true, or nothing is enforced.
resource "flexkube_etcd_user" "app" {
  cluster = flexkube_etcd_cluster.main.access
  name    = "app"
  roles   = ["app"]
}
