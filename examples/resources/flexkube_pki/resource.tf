locals {
  members = { m1 = "10.0.0.1", m2 = "10.0.0.2", m3 = "10.0.0.3" }
}

resource "flexkube_pki" "main" {
  certificate {
    algorithm = "ECDSA"
  }

  etcd {
    peers      = local.members
    client_cns = ["root", "kube-apiserver"]

    ca {
      validity_duration = "87600h"
    }
  }
}

resource "flexkube_etcd_cluster" "main" {
  pki_yaml = flexkube_pki.main.state_yaml

  ssh {}

  dynamic "member" {
    for_each = local.members

    content {
      name         = member.key
      peer_address = member.value
    }
  }
}
