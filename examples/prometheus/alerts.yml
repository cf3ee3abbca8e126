# The first group needs only the members' metrics, and the second the supervisor's.
groups:
  - name: etcd
    rules:
      - alert: EtcdNoQuorum
        expr: sum by (cluster) (etcd_server_has_leader or 0 * up{job="etcd"}) <= count by (cluster) (up{job="etcd"}) / 2
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.cluster }} has no quorum. Run status."
      - alert: EtcdMemberDown
        expr: up{job="etcd"} == 0 or etcd_server_has_leader == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is down, or has no leader. Run status."
      - alert: EtcdQuotaNearlyFull
        expr: etcd_mvcc_db_total_size_in_bytes / etcd_server_quota_backend_bytes > 0.8
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its quota. Run compact, then defragment."
      - alert: EtcdSlowFsync
        expr: histogram_quantile(0.99, rate(etcd_disk_wal_fsync_duration_seconds_bucket[5m])) > 0.064
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The disk of {{ $labels.instance }} is slow. Run doctor."
      - alert: EtcdFrequentElections
        expr: max by (cluster) (increase(etcd_server_leader_changes_seen_total[1h])) > 5
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.cluster }} changes its leader often. Run doctor."
  - name: flexkube
    rules:
      - alert: EtcdMemberDiverged
        expr: flexkube_member_diverged == 1 or increase(flexkube_divergences_total[1h]) > 0
        labels: { severity: critical }
        annotations:
          summary: "A member of {{ $labels.cluster }} has had other data than the rest. Run doctor, and check its disk and memory."
      - alert: EtcdClusterUnhealthy
        expr: flexkube_cluster_healthy == 0 unless on (cluster) (flexkube_member_drained == 1 and on (cluster) flexkube_cluster_has_quorum == 1)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.cluster }} has a member down or an alarm."
      - alert: EtcdMemberStillDrained
        expr: flexkube_member_drained == 1
        for: 4h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.member }} is still drained. Run resume."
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
      - alert: EtcdArchiveBehind
        expr: flexkube_archive_lag_seconds > 60
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The archive of {{ $labels.cluster }} lacks the latest changes. The supervisor's log says why."
      - alert: EtcdArchiveGap
        # A supervisor that starts after an outage may count the gap before its first scrape.
        expr: increase(flexkube_archive_gaps_total[1h]) > 0 or (flexkube_archive_gaps_total > 0 unless flexkube_archive_gaps_total offset 1h)
        labels: { severity: warning }
        annotations:
          summary: "Changes of {{ $labels.cluster }} were compacted before they were archived. The command verify shows which."
      - alert: EtcdCertificateExpiring
        expr: flexkube_certificate_expiry_timestamp_seconds - time() < 21 * 86400
        labels: { severity: warning }
        annotations:
          summary: "A certificate of {{ $labels.member }} expires within three weeks. Run terraform apply."
      - alert: EtcdClientCertificateExpiring
        expr: flexkube_client_certificate_expiry_timestamp_seconds - time() < 21 * 86400
        labels: { severity: warning }
        annotations:
          summary: "The certificate of {{ $labels.client }} expires within three weeks. Run terraform apply, and deploy the new one."
      - alert: EtcdSupervisorDown
        expr: absent(flexkube_clusters_watched)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "No supervisor is reporting."
