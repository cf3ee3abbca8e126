check "etcd" {
  data "flexkube_etcd_status" "main" {
    cluster      = flexkube_etcd_cluster.main.access
    wait_timeout = "30s"
  }

  assert {
    condition     = data.flexkube_etcd_status.main.healthy
    error_message = "etcd is not healthy."
  }
}
