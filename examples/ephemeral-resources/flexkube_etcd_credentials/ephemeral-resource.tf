ephemeral "flexkube_etcd_credentials" "admin" {
  cluster           = flexkube_etcd_cluster.main.access
  validity_duration = "15m"
}
