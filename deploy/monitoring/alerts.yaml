# Prometheus alert rules. They expect every broker to be scraped under the job "headrace".
groups:
  - name: headrace
    rules:
      - alert: HeadraceDown
        expr: up{job="headrace"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer. See its log."}
      - alert: HeadraceDiskFailing
        expr: headrace_disk_failing == 1
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot write to its disk, and refuses writes. Do not restart its host: the hot tier has the only copy."}
      - alert: HeadraceDiskFull
        expr: headrace_disk_room_bytes == 0
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} has reached min_free_disk, and refuses writes. Lower a retention, or drop a snapshot."}
      - alert: HeadraceDiskFillingUp
        expr: predict_linear(headrace_disk_room_bytes[1h], 4 * 3600) < 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "At this rate the disk of {{ $labels.instance }} is full within four hours."}
      - alert: HeadraceSpillingFallsBehind
        expr: headrace_unspilled_bytes / headrace_hot_tier_size_bytes > 0.8
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The disk of {{ $labels.instance }} is slower than its producers, who are being held back."}
      - alert: HeadraceSlowProduce
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(headrace_produce_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One write in a hundred waits over 0.5 s on {{ $labels.instance }}."}
      - alert: HeadraceOfflinePartitions
        expr: headrace_offline_partitions > 0
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "{{ $value }} partitions have no leader. See headrace cluster status."}
      - alert: HeadraceUnderMinIsr
        expr: headrace_under_min_isr_partitions > 0
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "{{ $value }} partitions that {{ $labels.instance }} leads refuse writes with acks=all, because too few replicas are in sync. See headrace cluster status."}
      - alert: HeadraceElectionLostRecords
        expr: time() - headrace_lossy_election_timestamp_seconds < 3600
        labels: {severity: critical}
        annotations: {summary: "In the last hour a leader was elected that may lack acknowledged records. headrace cluster status names the partitions and offsets."}
      - alert: HeadraceUnderReplicated
        expr: headrace_under_replicated_partitions > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} partitions that {{ $labels.instance }} leads lack a replica."}
      - alert: HeadraceLeaseLapsed
        expr: headrace_lease_lapsed == 1
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot reach etcd, so no failover can happen."}
      - alert: HeadraceCertificateExpiresSoon
        expr: headrace_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.setting }} of {{ $labels.instance }} has under 14 days left. Replace the file; then send SIGHUP for tls_cert, or restart for etcd_cert."}
      - alert: HeadraceCertificateAboutToExpire
        expr: headrace_certificate_expiry_timestamp_seconds - time() < 2 * 86400
        labels: {severity: critical}
        annotations: {summary: "The {{ $labels.setting }} of {{ $labels.instance }} has under two days left, or has expired."}
      - alert: HeadraceNearConnectionLimit
        expr: headrace_connections / headrace_max_connections > 0.9
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is near max_connections."}
      - alert: HeadraceGroupFallsBehind
        expr: >-
          sum by (group, topic) (headrace_group_lag) > 10000
          and sum by (group, topic) (deriv(headrace_group_lag[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Group {{ $labels.group }} is {{ $value }} behind on {{ $labels.topic }}, and losing ground."}
      - alert: HeadraceTrainerFallsBehind
        expr: >-
          headrace_trainer_lag_seconds > 300
          and deriv(headrace_trainer_lag_rows[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.job_name }} is {{ $value }} s behind on {{ $labels.topic }}, and losing ground."}
      - alert: HeadraceTrainerStalled
        expr: avg by (job_name, topic) (avg_over_time(headrace_trainer_stall_ratio[5m])) > 0.5
        for: 15m
        labels: {severity: info}
        annotations: {summary: "{{ $labels.job_name }} waits for {{ $labels.topic }} over half of its time. See headrace profile."}
