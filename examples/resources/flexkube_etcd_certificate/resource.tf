resource "flexkube_etcd_certificate" "app" {
  cluster           = flexkube_etcd_cluster.main.access
  common_name       = "app"
  validity_duration = "90d"
}
