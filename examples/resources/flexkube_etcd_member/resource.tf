resource "flexkube_etcd_member" "more" {
  for_each = { m4 = "10.0.0.4", m5 = "10.0.0.5" }

  cluster      = flexkube_etcd_cluster.main.access
  name         = each.key
  peer_address = each.value

  host {
    ssh {}
  }
}
