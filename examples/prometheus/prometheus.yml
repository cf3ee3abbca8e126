scrape_configs:
  - job_name: etcd
    scrape_interval: 5s
    file_sd_configs:
      - files: [etcd-targets.json]
