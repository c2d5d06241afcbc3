# Printed by `dlq-warden rules`. To change a threshold, change it in dlq-warden's configuration and print again.
groups:
- name: rocketmq-dlq
  rules:
  - alert: RocketMQDLQBacklog
    expr: max by (cluster, group) (last_over_time(rocketmq_dlq_backlog_messages[5m])) > 100
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: The dead-letter backlog is above its threshold.
      description: '{{ $labels.group }} on {{ $labels.cluster }}: the backlog is {{ $value | printf "%.0f" }}.'
      runbook_url: docs/runbook.md#rocketmqdlqbacklog
  - alert: RocketMQDLQBacklog
    expr: |-
      max by (cluster, group) (last_over_time(rocketmq_dlq_backlog_messages[5m])) > 1000
      and (max by (cluster, group) (last_over_time(rocketmq_dlq_recent_arrived_messages[5m])) >= 10
      or round(max by (cluster, group) (last_over_time(rocketmq_dlq_growth_messages_per_second[5m])) * 300) >= 10)
    labels:
      severity: critical
    annotations:
      summary: A large backlog of dead letters is growing.
      description: '{{ $labels.group }} on {{ $labels.cluster }}: the backlog is {{ $value | printf "%.0f" }}, and rising.'
      runbook_url: docs/runbook.md#rocketmqdlqbacklog
  - alert: RocketMQDLQStale
    expr: |-
      time() - max by (cluster, group) (last_over_time(rocketmq_dlq_oldest_message_timestamp_seconds[5m])) > 86400
      and max by (cluster, group) (last_over_time(rocketmq_dlq_backlog_messages[5m])) > 0
    labels:
      severity: warning
    annotations:
      summary: Old dead letters are still in the backlog.
      description: '{{ $labels.group }} on {{ $labels.cluster }}: the oldest letter was dead-lettered {{ $value | humanizeDuration }} ago.'
      runbook_url: docs/runbook.md#rocketmqdlqstale
  - alert: RocketMQMessageRetrying
    expr: |-
      max by (cluster, group) (last_over_time(rocketmq_dlq_retrying_messages[5m])) >= 10
      or (max by (cluster, group) (last_over_time(rocketmq_dlq_retrying_messages[5m])) >= 1)
      and max by (cluster, group) (last_over_time(rocketmq_dlq_critical_group_info[5m]))
    labels:
      severity: warning
    annotations:
      summary: Messages keep failing, and will be dead-lettered.
      description: '{{ $labels.group }} on {{ $labels.cluster }}: messages that keep failing: {{ $value | printf "%.0f" }}.'
      runbook_url: docs/runbook.md#rocketmqmessageretrying
  - alert: RocketMQMessageRetrying
    expr: |-
      max by (cluster, group) (last_over_time(rocketmq_dlq_retrying_messages[5m])) >= 1000
      or max by (cluster, group) (last_over_time(rocketmq_dlq_retrying_persistent_messages[5m])) >= 3
    labels:
      severity: critical
    annotations:
      summary: A consumer is failing, and its messages will be dead-lettered.
      description: '{{ $labels.group }} on {{ $labels.cluster }}: messages that keep failing: {{ $value | printf "%.0f" }}.'
      runbook_url: docs/runbook.md#rocketmqmessageretrying
  - alert: RocketMQDLQRecoveryFailing
    expr: |-
      max by (cluster, group) (last_over_time(rocketmq_dlq_recovery_success_ratio[5m])) < 0.8
      and max by (cluster, group) (last_over_time(rocketmq_dlq_recovery_window_attempts[5m])) > 10
    labels:
      severity: warning
    annotations:
      summary: Too few resends succeed.
      description: '{{ $labels.group }} on {{ $labels.cluster }}: {{ $value | humanizePercentage }} of recent resends succeeded.'
      runbook_url: docs/runbook.md#rocketmqdlqrecoveryfailing
  - alert: RocketMQDLQRecoveryFailing
    expr: |-
      (max by (cluster, group) (last_over_time(rocketmq_dlq_recovery_success_ratio[5m])) < 0.5
      and max by (cluster, group) (last_over_time(rocketmq_dlq_recovery_window_attempts[5m])) > 10
      unless (max by (cluster, group) (last_over_time(rocketmq_dlq_recovery_window_attempts[5m]))
        - max by (cluster, group) (last_over_time(rocketmq_dlq_recovery_window_operator_failures[5m]))) <= 10
      unless round(max by (cluster, group) (last_over_time(rocketmq_dlq_recovery_success_ratio[5m]))
        * max by (cluster, group) (last_over_time(rocketmq_dlq_recovery_window_attempts[5m])))
        / (max by (cluster, group) (last_over_time(rocketmq_dlq_recovery_window_attempts[5m]))
        - max by (cluster, group) (last_over_time(rocketmq_dlq_recovery_window_operator_failures[5m]))) >= 0.5)
      and max by (cluster, group) (last_over_time(rocketmq_dlq_critical_group_info[5m]))
    labels:
      severity: critical
    annotations:
      summary: Resends to a critical group are failing.
      description: '{{ $labels.group }} on {{ $labels.cluster }}: {{ $value | humanizePercentage }} of recent resends succeeded.'
      runbook_url: docs/runbook.md#rocketmqdlqrecoveryfailing
  - alert: RocketMQDLQRecoveryPaused
    expr: |-
      time() - (max by (cluster, group) (last_over_time(rocketmq_dlq_recovery_paused_timestamp_seconds{cause="breaker"}[5m])) > 0)
      or time() - (max by (cluster, group) (last_over_time(rocketmq_dlq_recovery_paused_timestamp_seconds{cause="refused"}[5m])) > 0) >= 300
    labels:
      severity: warning
    annotations:
      summary: Automatic recovery has stopped.
      description: '{{ $labels.group }} on {{ $labels.cluster }}: nothing has been resent for {{ $value | humanizeDuration }}.'
      runbook_url: docs/runbook.md#rocketmqdlqrecoverypaused
  - alert: RocketMQDLQRecoveryPaused
    expr: |-
      (time() - (max by (cluster, group) (last_over_time(rocketmq_dlq_recovery_paused_timestamp_seconds{cause="breaker"}[5m])) > 0)
      or time() - (max by (cluster, group) (last_over_time(rocketmq_dlq_recovery_paused_timestamp_seconds{cause="refused"}[5m])) > 0) >= 300)
      and max by (cluster, group) (last_over_time(rocketmq_dlq_critical_group_info[5m]))
    labels:
      severity: critical
    annotations:
      summary: Automatic recovery of a critical group has stopped.
      description: '{{ $labels.group }} on {{ $labels.cluster }}: nothing has been resent for {{ $value | humanizeDuration }}.'
      runbook_url: docs/runbook.md#rocketmqdlqrecoverypaused
  - alert: RocketMQDLQRecoveryStalled
    expr: max by (cluster, group) (last_over_time(rocketmq_dlq_overdue_age_seconds[5m])) > 240
    for: 1m
    labels:
      severity: warning
    annotations:
      summary: Dead letters are not being recovered.
      description: '{{ $labels.group }} on {{ $labels.cluster }}: letters have been overdue for {{ $value | humanizeDuration }}.{{ with printf "rocketmq_dlq_overdue_cause_info{cluster=%q, group=%q}" $labels.cluster $labels.group | query }} Cause: {{ . | first | label "cause" }}.{{ end }}'
      runbook_url: docs/runbook.md#rocketmqdlqrecoverystalled
  - alert: RocketMQDLQRecoveryStalled
    expr: max by (cluster, group) (last_over_time(rocketmq_dlq_critical_overdue_age_seconds[5m])) > 240
    for: 1m
    labels:
      severity: critical
    annotations:
      summary: Dead letters of a critical group are not being recovered.
      description: '{{ $labels.group }} on {{ $labels.cluster }}: letters have been overdue for {{ $value | humanizeDuration }}.{{ with printf "rocketmq_dlq_overdue_cause_info{cluster=%q, group=%q}" $labels.cluster $labels.group | query }} Cause: {{ . | first | label "cause" }}.{{ end }}'
      runbook_url: docs/runbook.md#rocketmqdlqrecoverystalled
  - alert: RocketMQDLQManualHandling
    expr: |-
      max by (cluster, group) (last_over_time(rocketmq_dlq_manual_messages[5m])) > 0
      or max by (cluster, group) (last_over_time(rocketmq_dlq_unattended_messages[5m])) > 0
    labels:
      severity: warning
    annotations:
      summary: Dead letters need manual handling.
      description: '{{ $labels.group }} on {{ $labels.cluster }}: letters awaiting manual handling: {{ $value | printf "%.0f" }}.'
      runbook_url: docs/runbook.md#rocketmqdlqmanualhandling
  - alert: RocketMQDLQManualHandling
    expr: |-
      max by (cluster, group) (last_over_time(rocketmq_dlq_manual_messages[5m])) > 0
      and time() - max by (cluster, group) (last_over_time(rocketmq_dlq_last_manual_timestamp_seconds[5m])) < 300
    labels:
      severity: critical
    annotations:
      summary: A new dead letter needs manual handling.
      description: '{{ $labels.group }} on {{ $labels.cluster }}: letters awaiting manual handling: {{ $value | printf "%.0f" }}.'
      runbook_url: docs/runbook.md#rocketmqdlqmanualhandling
  - alert: RocketMQDLQArchiveIncomplete
    expr: |-
      max by (cluster, group) (last_over_time(rocketmq_dlq_archive_stopped[5m])) == 1
      or time() - max by (cluster, group) (last_over_time(rocketmq_dlq_last_lost_timestamp_seconds[5m])) < 7200
    labels:
      severity: warning
    annotations:
      summary: Dead letters are missing from the archive.
      description: '{{ $labels.group }} on {{ $labels.cluster }}: the archive is full, a queue is unreadable, or records expired unread.'
      runbook_url: docs/runbook.md#rocketmqdlqarchiveincomplete
  - alert: RocketMQDLQArchiveIncomplete
    expr: |-
      (max by (cluster, group) (last_over_time(rocketmq_dlq_offset_unreadable[5m])) == 1)
      and max by (cluster, group) (last_over_time(rocketmq_dlq_critical_group_info[5m]))
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: A dead-letter queue of a critical group cannot be read.
      description: '{{ $labels.group }} on {{ $labels.cluster }}: new dead letters are not detected.'
      runbook_url: docs/runbook.md#rocketmqdlqarchiveincomplete
  - alert: RocketMQDLQBlind
    expr: min by (cluster) (last_over_time(rocketmq_dlq_broker_up[5m]) or last_over_time(rocketmq_dlq_up[5m])) == 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: A broker cannot be read.
      description: Dead letters on part of cluster {{ $labels.cluster }} are not detected.
      runbook_url: docs/runbook.md#rocketmqdlqblind
  - alert: RocketMQDLQBlind
    expr: min by (cluster) (last_over_time(rocketmq_dlq_up[5m])) == 0
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: A cluster cannot be read.
      description: Dead letters on cluster {{ $labels.cluster }} are not detected.
      runbook_url: docs/runbook.md#rocketmqdlqblind
  - alert: DLQWardenStoreUnavailable
    expr: min(rocketmq_dlq_store_up) == 0
    for: 15s
    labels:
      severity: warning
    annotations:
      summary: dlq-warden cannot use its store.
      description: Dead letters are counted, but none is archived or resent.
      runbook_url: docs/runbook.md#dlqwardenstoreunavailable
  - alert: DLQWardenStoreUnavailable
    expr: min(rocketmq_dlq_store_up) == 0
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: dlq-warden still cannot use its store.
      description: Dead letters are counted, but none is archived or resent.
      runbook_url: docs/runbook.md#dlqwardenstoreunavailable
- name: rocketmq-dlq-compatibility
  rules:
  - record: rocketmq_message_accumulation
    expr: label_replace(max by (cluster, group) (last_over_time(rocketmq_dlq_backlog_messages[5m])), "queue", "%DLQ%$1", "group", "(.+)")
- name: dlq-warden
  rules:
  - alert: DLQWardenDown
    expr: absent(rocketmq_dlq_build_info)
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: dlq-warden is down.
      description: No replica can be scraped, so the dead-letter queues are not monitored.
      runbook_url: docs/runbook.md#dlqwardendown
  - alert: DLQWardenNoticesFailing
    expr: |-
      sum by (channel) (increase(rocketmq_dlq_notifications_total{outcome="failed"}[10m])) > 0
      unless sum by (channel) (increase(rocketmq_dlq_notifications_total{outcome="sent"}[10m])) > 0
      or sum by (channel) (increase(rocketmq_dlq_notifications_total{outcome="dropped"}[10m])) > 0
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: dlq-warden cannot deliver its notifications.
      description: Notifications to channel {{ $labels.channel }} are not being delivered.
      runbook_url: docs/runbook.md#dlqwardennoticesfailing
