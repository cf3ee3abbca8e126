resource "flexkube_containers" "proxy" {
  host_configured_container {
    name         = "proxy"
    config_files = { "/etc/proxy/haproxy.cfg" = "defaults\n  mode tcp\n" }

    container {
      config {
        name  = "proxy"
        image = "haproxy:3.0"
        user  = "99" # owns the file

        mount {
          source = "/etc/proxy/"
          target = "/usr/local/etc/haproxy"
        }

        port {
          port = 8443
        }
      }
    }

    host {
      ssh {
        address = "10.0.0.9"
      }
    }
  }
}
