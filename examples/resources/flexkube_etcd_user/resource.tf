# It logs in with the certificate that the cluster's client_cns = ["app"] issues.
resource "flexkube_etcd_user" "app" {
  cluster = flexkube_etcd_cluster.main.access
  name    = "app"
  roles   = ["app"]
}
