terraform {
  required_providers {
    flexkube = { source = "terraform.local/flexkube/flexkube" }
  }
}

variable "ssh_private_key" {
  type      = string
  sensitive = true
}

# This block is optional. Without it, the provider logs in as root with the SSH agent's keys.
provider "flexkube" {
  ssh {
    user             = "deploy"
    private_key      = var.ssh_private_key
    known_hosts_file = "~/.ssh/known_hosts"
  }
}
