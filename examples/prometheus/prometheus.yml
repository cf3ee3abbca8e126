rule_files: [alerts.yml]

scrape_configs:
  - job_name: etcd
    scrape_interval: 5s
    file_sd_configs:
      - files: [etcd-targets.json]

  # The command `supervise`, as examples/supervisor runs it.
  - job_name: flexkube
    scrape_interval: 5s
    static_configs:
      - targets: [127.0.0.1:9379]
