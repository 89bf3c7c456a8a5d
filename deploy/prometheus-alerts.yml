# Example alerts. They expect a scrape job named corecast, and their thresholds are a start; see docs/monitoring.md.
groups:
  - name: corecast
    rules:
      - alert: CorecastDown
        expr: up{job="corecast"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          remedy: Ask its /healthz. If that answers 200, check the scrape's login and http_hosts; if not, read its log.

      - alert: CorecastRestarting
        expr: changes(process_start_time_seconds{job="corecast"}[15m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has restarted {{ $value }} times in 15 minutes."
          remedy: Read the end of each run's log, and look in the kernel's for the out-of-memory killer.

      - alert: CorecastDiskFull
        expr: corecast_disk_full == 1
        labels: {severity: critical}
        annotations:
          summary: The disk of {{ $labels.instance }} is full, so persistent messages are refused.
          remedy: Consume, purge or delete the largest of `corecast backlogs`, or free some space.

      # The second half keeps one large write from looking like a trend.
      - alert: CorecastDiskFilling
        expr: >
          predict_linear(corecast_disk_free_bytes[30m], 4 * 3600) < 0
          and deriv(corecast_disk_free_bytes[5m]) < 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: At this rate the disk of {{ $labels.instance }} is full within four hours.
          remedy: Find what grows with `corecast backlogs --sort bytes`, and start its consumer or give it a limit.

      - alert: CorecastDiskBehind
        expr: avg_over_time(corecast_disk_behind[5m]) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Publishers wait for the disk of {{ $labels.instance }} most of the time.
          remedy: Look for other load on the disk, or use a faster one.

      - alert: CorecastSlowSyncs
        expr: histogram_quantile(0.99, rate(corecast_sync_duration_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than 1% of the syncs of {{ $labels.instance }} take over 100 ms.
          remedy: Look for other load on the disk, or use a faster one.

      - alert: CorecastConnectionsNearLimit
        expr: corecast_connections / corecast_max_connections > 0.9
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanizePercentage }} of the connections that it takes."
          remedy: Look for a leak in `corecast connections`, or raise limits.connections and the limit on open files.

      - alert: CorecastMemoryNearBudget
        expr: corecast_shard_memory_bytes / corecast_shard_max_memory_bytes > 0.875
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Shard {{ $labels.shard }} of {{ $labels.instance }} is at its share of the memory budget.
          remedy: Kick the first of `corecast connections`, which are the slowest, or raise limits.memory.

      - alert: CorecastShardBusy
        expr: rate(corecast_shard_cpu_seconds_total[5m]) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Shard {{ $labels.shard }} of {{ $labels.instance }} uses nearly all of its core.
          remedy: Find its busiest family in the console, and spread that or slow its publisher.

      # A message that a later one has replaced is no loss.
      - alert: CorecastReceiversMissMessages
        expr: sum without (reason) (rate(corecast_dropped_messages_total{reason=~"shed|expired"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Slow receivers of {{ $labels.instance }} miss {{ $value | humanize }} messages a second.
          remedy: Find them with `corecast connections --sort missed`. They need to read faster, or a durable subscription.

      - alert: CorecastBacklogMissesMessages
        expr: rate(corecast_dropped_messages_total{reason="backlog_full"}[2m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Full durables of {{ $labels.instance }} miss {{ $value | humanize }} messages a second.
          remedy: Find the durable with `corecast status`. Consume from it, delete it, or give it more room.

      - alert: CorecastBacklogFull
        expr: rate(corecast_refused_messages_total{reason="backlog_full"}[2m]) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses publishes because a backlog is full."
          remedy: Find it with `corecast backlogs`. Consume from it or purge it, or raise its policy's limit.

      - alert: CorecastDeadLetters
        expr: rate(corecast_dead_messages_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Messages leave the backlogs of {{ $labels.instance }} undelivered ({{ $labels.reason }}).
          remedy: Read the dead letters with `corecast peek --json`, mend their consumer, and send them back.

      # One that only keeps what it has, such as old dead letters, is no news.
      - alert: CorecastBacklogUnattended
        expr: delta(corecast_backlog_waiting_messages[5m]) > 0 and corecast_backlog_consumers == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Nobody consumes {{ $labels.name }} ({{ $labels.kind }}) on {{ $labels.instance }}, and it grows.
          remedy: Start its consumer, or delete it if nobody needs it.

      - alert: CorecastConsumersBehind
        expr: corecast_backlog_oldest_message_age_seconds > 900 and corecast_backlog_consumers > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The consumers of {{ $labels.name }} ({{ $labels.kind }}) on {{ $labels.instance }} are over 15 minutes behind.
          remedy: Add consumers, or find one that is stuck with `corecast connections --sort unacknowledged`.

      - alert: CorecastStreamMissesMessages
        expr: increase(corecast_stream_missed_messages_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The stream {{ $labels.stream }} on {{ $labels.instance }} has no room for messages, so its history has a gap.
          remedy: Free some space, or give the stream limits that fit the disk with `corecast stream set`.

      - alert: CorecastLoginsFailing
        expr: rate(corecast_failed_logins_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Logins to {{ $labels.instance }} keep failing.
          remedy: Find the address in the broker's log, and correct that client's password or block it.

  # These take the targets that differ only in `instance` for one cluster. Give each of several clusters a label.
  - name: corecast-cluster
    rules:
      - alert: CorecastClusterNotServing
        expr: max without (instance) (corecast_cluster_serving) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No node of the cluster serves clients.
          remedy: Run `corecast cluster status`, and start the nodes that are down. Most nodes must reach each other.

      - alert: CorecastClusterCopyNotInStep
        expr: max without (instance) (corecast_cluster_lagging_copies) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The copies on {{ $labels.node }} are not in step, so one more failure may stop their partitions.
          remedy: Run `corecast cluster status`, and start that node, free some space on it, or replace it.

      # A node that is replaced counts from 0 to the cluster's term, which increase() would take for elections.
      - alert: CorecastClusterElections
        expr: >
          max without (instance) (corecast_cluster_elections_total)
          - max without (instance) (corecast_cluster_elections_total offset 15m) > 5
        labels: {severity: warning}
        annotations:
          summary: The cluster has had {{ $value }} elections in 15 minutes.
          remedy: Look for restarts, slow disks and lost packets on the nodes, or raise cluster.timeout.
