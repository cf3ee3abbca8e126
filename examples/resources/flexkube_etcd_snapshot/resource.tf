resource "flexkube_etcd_snapshot" "daily" {
  cluster = flexkube_etcd_cluster.main.access
  max_age = "24h"
  keep    = 14

  s3 {
    bucket = "backups"
    prefix = "etcd"
  }
}
