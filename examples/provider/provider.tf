terraform {
  required_providers {
    flexkube = { source = "terraform.local/flexkube/flexkube" }
  }
}

variable "ssh_private_key" {
  type      = string
  sensitive = true
}

# Optional: with no block, hosts are entered as root with the SSH agent's keys.
provider "flexkube" {
  ssh {
    user             = "deploy"
    private_key      = var.ssh_private_key
    known_hosts_file = "~/.ssh/known_hosts"
  }
}
