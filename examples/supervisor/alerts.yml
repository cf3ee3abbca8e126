groups:
  - name: flexkube
    rules:
      - alert: EtcdClusterUnhealthy
        expr: flexkube_cluster_healthy == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.cluster }} has a member down or an alarm."
      - alert: EtcdRepairFailing
        expr: flexkube_cluster_repair_failing == 1
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.cluster }} cannot be repaired. The supervisor's log says why."
      - alert: EtcdSupervisorStandingDown
        expr: flexkube_cluster_standing_down == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.cluster }} is ahead of the supervisor's state. Finish the apply, or renew the state."
      - alert: EtcdSnapshotOld
        expr: flexkube_snapshot_age_seconds > 3 * 3600 or increase(flexkube_snapshots_total{outcome="failure"}[1h]) > 3
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.cluster }} has no recent snapshot."
      - alert: EtcdCertificateEnding
        expr: flexkube_certificate_expiry_timestamp_seconds - time() < 21 * 86400
        labels: { severity: warning }
        annotations:
          summary: "A certificate of {{ $labels.member }} ends within three weeks. Run terraform apply."
      - alert: EtcdSupervisorDown
        expr: absent(flexkube_clusters_watched)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "No supervisor is reporting."
