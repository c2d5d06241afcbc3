# For `promtool test rules`: each alert fires at the expected time and not earlier, with exactly these annotations.
rule_files:
  - ../../rules/dlq-warden.rules.yml

tests:
  - name: a backlog fires once for two replicas, and through missed scrapes
    interval: 1m
    input_series:
      - series: rocketmq_dlq_backlog_messages{cluster="main", group="ORDER", instance="a"}
        values: 100 101x3 stale _ 101x6 0
      - series: rocketmq_dlq_backlog_messages{cluster="main", group="ORDER", instance="b"}
        values: 100 101x3 stale _ 101x6 0
    alert_rule_test:
      - {alertname: RocketMQDLQBacklog, eval_time: 10m, exp_alerts: []}
      - alertname: RocketMQDLQBacklog
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main, group: ORDER}
            exp_annotations:
              summary: The dead-letter backlog is above its threshold.
              description: 'ORDER on main: the backlog is 101.'
              runbook_url: docs/runbook.md#rocketmqdlqbacklog
      - {alertname: RocketMQDLQBacklog, eval_time: 14m, exp_alerts: []}

  - name: a large backlog is critical only while it grows
    interval: 1m
    input_series:
      - series: rocketmq_dlq_backlog_messages{cluster="main", group="ORDER"}
        values: 1000 2000000x2
      - series: rocketmq_dlq_growth_messages_per_second{cluster="main", group="ORDER"}
        values: 1 0.03 0.03333333333333333 0
    alert_rule_test:
      - {alertname: RocketMQDLQBacklog, eval_time: 0m, exp_alerts: []}
      - {alertname: RocketMQDLQBacklog, eval_time: 1m, exp_alerts: []}
      - alertname: RocketMQDLQBacklog
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, cluster: main, group: ORDER}
            exp_annotations:
              summary: A large backlog of dead letters is growing.
              description: 'ORDER on main: the backlog is 2000000, and rising.'
              runbook_url: docs/runbook.md#rocketmqdlqbacklog
      - {alertname: RocketMQDLQBacklog, eval_time: 3m, exp_alerts: []}

  - name: a clean-up hides no burst
    interval: 1m
    input_series:
      - series: rocketmq_dlq_backlog_messages{cluster="main", group="ORDER"}
        values: 3000x2
      - series: rocketmq_dlq_growth_messages_per_second{cluster="main", group="ORDER"}
        values: -3.3x2
      - series: rocketmq_dlq_recent_arrived_messages{cluster="main", group="ORDER"}
        values: 9 10 0
    alert_rule_test:
      - {alertname: RocketMQDLQBacklog, eval_time: 0m, exp_alerts: []}
      - alertname: RocketMQDLQBacklog
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, cluster: main, group: ORDER}
            exp_annotations:
              summary: A large backlog of dead letters is growing.
              description: 'ORDER on main: the backlog is 3000, and rising.'
              runbook_url: docs/runbook.md#rocketmqdlqbacklog
      - {alertname: RocketMQDLQBacklog, eval_time: 2m, exp_alerts: []}

  - name: overdue letters fire after five minutes with their cause, but not when recovery catches up at once
    interval: 1m
    input_series:
      - series: rocketmq_dlq_overdue_age_seconds{cluster="main", group="ORDER"}
        values: 7200 0 61+60x5 0
      - series: rocketmq_dlq_critical_overdue_age_seconds{cluster="main", group="ORDER"}
        values: 7200 0 61+60x5 0
      - series: rocketmq_dlq_overdue_cause_info{cluster="main", group="ORDER", cause="no_consumer"}
        values: 1 stale 1x5 stale
    alert_rule_test:
      - {alertname: RocketMQDLQRecoveryStalled, eval_time: 0m, exp_alerts: []}
      - {alertname: RocketMQDLQRecoveryStalled, eval_time: 5m, exp_alerts: []}
      - alertname: RocketMQDLQRecoveryStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main, group: ORDER}
            exp_annotations:
              summary: Dead letters are not being recovered.
              description: 'ORDER on main: letters have been overdue for 5m 1s. Cause: no_consumer.'
              runbook_url: docs/runbook.md#rocketmqdlqrecoverystalled
          - exp_labels: {severity: critical, cluster: main, group: ORDER}
            exp_annotations:
              summary: Dead letters of a critical group are not being recovered.
              description: 'ORDER on main: letters have been overdue for 5m 1s. Cause: no_consumer.'
              runbook_url: docs/runbook.md#rocketmqdlqrecoverystalled
      - {alertname: RocketMQDLQRecoveryStalled, eval_time: 8m, exp_alerts: []}

  - name: a letter goes stale after a day
    interval: 1m
    input_series:
      - series: rocketmq_dlq_backlog_messages{cluster="main", group="ORDER"}
        values: 1 1 1 0
      - series: rocketmq_dlq_oldest_message_timestamp_seconds{cluster="main", group="ORDER"}
        values: -86340 -86340 -86340 stale
    alert_rule_test:
      - {alertname: RocketMQDLQStale, eval_time: 1m, exp_alerts: []}
      - alertname: RocketMQDLQStale
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main, group: ORDER}
            exp_annotations:
              summary: Old dead letters are still in the backlog.
              description: 'ORDER on main: the oldest letter was dead-lettered 1d 0h 1m 0s ago.'
              runbook_url: docs/runbook.md#rocketmqdlqstale
      - {alertname: RocketMQDLQStale, eval_time: 3m, exp_alerts: []}

  - name: ten failing messages are a warning, and a thousand are critical
    interval: 1m
    input_series:
      - series: rocketmq_dlq_retrying_messages{cluster="main", group="ORDER"}
        values: 9 10 1000
    alert_rule_test:
      - {alertname: RocketMQMessageRetrying, eval_time: 0m, exp_alerts: []}
      - alertname: RocketMQMessageRetrying
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main, group: ORDER}
            exp_annotations:
              summary: Messages keep failing, and will be dead-lettered.
              description: 'ORDER on main: messages that keep failing: 10.'
              runbook_url: docs/runbook.md#rocketmqmessageretrying
      - alertname: RocketMQMessageRetrying
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main, group: ORDER}
            exp_annotations:
              summary: Messages keep failing, and will be dead-lettered.
              description: 'ORDER on main: messages that keep failing: 1000.'
              runbook_url: docs/runbook.md#rocketmqmessageretrying
          - exp_labels: {severity: critical, cluster: main, group: ORDER}
            exp_annotations:
              summary: A consumer is failing, and its messages will be dead-lettered.
              description: 'ORDER on main: messages that keep failing: 1000.'
              runbook_url: docs/runbook.md#rocketmqmessageretrying

  # With stock delays, a message is counted after 6m40s, and is persistent after 10m40s.
  - name: a critical group whose one message a minute always fails is critical after 13 minutes
    interval: 1m
    input_series:
      - series: rocketmq_dlq_critical_group_info{cluster="main", group="ORDER"}
        values: 1x30
      - series: rocketmq_dlq_retrying_messages{cluster="main", group="ORDER"}
        values: 0x6 1+1x23
      - series: rocketmq_dlq_retrying_persistent_messages{cluster="main", group="ORDER"}
        values: 0x10 1+1x19
    alert_rule_test:
      - alertname: RocketMQMessageRetrying
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main, group: ORDER}
            exp_annotations:
              summary: Messages keep failing, and will be dead-lettered.
              description: 'ORDER on main: messages that keep failing: 6.'
              runbook_url: docs/runbook.md#rocketmqmessageretrying
      - alertname: RocketMQMessageRetrying
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main, group: ORDER}
            exp_annotations:
              summary: Messages keep failing, and will be dead-lettered.
              description: 'ORDER on main: messages that keep failing: 7.'
              runbook_url: docs/runbook.md#rocketmqmessageretrying
          - exp_labels: {severity: critical, cluster: main, group: ORDER}
            exp_annotations:
              summary: A consumer is failing, and its messages will be dead-lettered.
              description: 'ORDER on main: messages that keep failing: 3.'
              runbook_url: docs/runbook.md#rocketmqmessageretrying

  - name: one poison message in a critical group is only a warning
    interval: 1m
    input_series:
      - series: rocketmq_dlq_critical_group_info{cluster="main", group="ORDER"}
        values: 1x30
      - series: rocketmq_dlq_retrying_messages{cluster="main", group="ORDER"}
        values: 0x6 1x23
      - series: rocketmq_dlq_retrying_persistent_messages{cluster="main", group="ORDER"}
        values: 0x10 1x19
    alert_rule_test:
      - alertname: RocketMQMessageRetrying
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main, group: ORDER}
            exp_annotations:
              summary: Messages keep failing, and will be dead-lettered.
              description: 'ORDER on main: messages that keep failing: 1.'
              runbook_url: docs/runbook.md#rocketmqmessageretrying

  - name: messages that succeed on their fifth retry, after a slow deployment, are only a warning
    interval: 1m
    input_series:
      - series: rocketmq_dlq_critical_group_info{cluster="main", group="ORDER"}
        values: 1x30
      - series: rocketmq_dlq_retrying_messages{cluster="main", group="ORDER"}
        values: 0x6 300 400x14 100 0x6
      - series: rocketmq_dlq_retrying_persistent_messages{cluster="main", group="ORDER"}
        values: 0x30
    alert_rule_test:
      - alertname: RocketMQMessageRetrying
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main, group: ORDER}
            exp_annotations:
              summary: Messages keep failing, and will be dead-lettered.
              description: 'ORDER on main: messages that keep failing: 400.'
              runbook_url: docs/runbook.md#rocketmqmessageretrying

  - name: failing recovery needs more than ten resends
    interval: 1m
    input_series:
      - series: rocketmq_dlq_recovery_success_ratio{cluster="main", group="ORDER"}
        values: 0.1 0.8 0.25
      - series: rocketmq_dlq_recovery_window_attempts{cluster="main", group="ORDER"}
        values: 10 20 20
    alert_rule_test:
      - {alertname: RocketMQDLQRecoveryFailing, eval_time: 0m, exp_alerts: []}
      - {alertname: RocketMQDLQRecoveryFailing, eval_time: 1m, exp_alerts: []}
      - alertname: RocketMQDLQRecoveryFailing
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main, group: ORDER}
            exp_annotations:
              summary: Too few resends succeed.
              description: 'ORDER on main: 25% of recent resends succeeded.'
              runbook_url: docs/runbook.md#rocketmqdlqrecoveryfailing

  - name: failures of a person's own resends are never critical
    interval: 1m
    input_series:
      - series: rocketmq_dlq_critical_group_info{cluster="main", group="ORDER"}
        values: 1x3
      - series: rocketmq_dlq_recovery_success_ratio{cluster="main", group="ORDER"}
        values: 0 0 0.25 0.25
      - series: rocketmq_dlq_recovery_window_attempts{cluster="main", group="ORDER"}
        values: 40x3
      - series: rocketmq_dlq_recovery_window_operator_failures{cluster="main", group="ORDER"}
        values: 40 30 20 19
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertname="RocketMQDLQRecoveryFailing"}[10m])
        eval_time: 3m
        exp_samples:
          - labels: '{alertname="RocketMQDLQRecoveryFailing", alertstate="firing", cluster="main", group="ORDER", severity="warning"}'
            value: 4
          - labels: '{alertname="RocketMQDLQRecoveryFailing", alertstate="firing", cluster="main", group="ORDER", severity="critical"}'
            value: 1

  - name: refused sends fire after five minutes, and the breaker at once
    interval: 1m
    input_series:
      - series: rocketmq_dlq_recovery_paused_timestamp_seconds{cluster="main", group="ORDER", cause="refused"}
        values: 0 60x5 0x10
      - series: rocketmq_dlq_recovery_paused_timestamp_seconds{cluster="main", group="ORDER", cause="breaker"}
        values: 0x7 470 0x10
    alert_rule_test:
      - {alertname: RocketMQDLQRecoveryPaused, eval_time: 5m, exp_alerts: []}
      - alertname: RocketMQDLQRecoveryPaused
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main, group: ORDER}
            exp_annotations:
              summary: Automatic recovery has stopped.
              description: 'ORDER on main: nothing has been resent for 5m 0s.'
              runbook_url: docs/runbook.md#rocketmqdlqrecoverypaused
      - {alertname: RocketMQDLQRecoveryPaused, eval_time: 7m, exp_alerts: []}
      - alertname: RocketMQDLQRecoveryPaused
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main, group: ORDER}
            exp_annotations:
              summary: Automatic recovery has stopped.
              description: 'ORDER on main: nothing has been resent for 10s.'
              runbook_url: docs/runbook.md#rocketmqdlqrecoverypaused
      - {alertname: RocketMQDLQRecoveryPaused, eval_time: 9m, exp_alerts: []}

  - name: a critical group has lower thresholds and higher severities
    interval: 1m
    input_series:
      - series: rocketmq_dlq_critical_group_info{cluster="main", group="ORDER"}
        values: 1 1
      - series: rocketmq_dlq_retrying_messages{cluster="main", group="ORDER"}
        values: 0 1
      - series: rocketmq_dlq_recovery_success_ratio{cluster="main", group="ORDER"}
        values: 1 0.45
      - series: rocketmq_dlq_recovery_window_attempts{cluster="main", group="ORDER"}
        values: 20 20
      - series: rocketmq_dlq_recovery_paused_timestamp_seconds{cluster="main", group="ORDER", cause="breaker"}
        values: 0 50
    alert_rule_test:
      - {alertname: RocketMQMessageRetrying, eval_time: 0m, exp_alerts: []}
      - alertname: RocketMQMessageRetrying
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main, group: ORDER}
            exp_annotations:
              summary: Messages keep failing, and will be dead-lettered.
              description: 'ORDER on main: messages that keep failing: 1.'
              runbook_url: docs/runbook.md#rocketmqmessageretrying
      - {alertname: RocketMQDLQRecoveryFailing, eval_time: 0m, exp_alerts: []}
      - alertname: RocketMQDLQRecoveryFailing
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main, group: ORDER}
            exp_annotations:
              summary: Too few resends succeed.
              description: 'ORDER on main: 45% of recent resends succeeded.'
              runbook_url: docs/runbook.md#rocketmqdlqrecoveryfailing
          - exp_labels: {severity: critical, cluster: main, group: ORDER}
            exp_annotations:
              summary: Resends to a critical group are failing.
              description: 'ORDER on main: 45% of recent resends succeeded.'
              runbook_url: docs/runbook.md#rocketmqdlqrecoveryfailing
      - {alertname: RocketMQDLQRecoveryPaused, eval_time: 0m, exp_alerts: []}
      - alertname: RocketMQDLQRecoveryPaused
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main, group: ORDER}
            exp_annotations:
              summary: Automatic recovery has stopped.
              description: 'ORDER on main: nothing has been resent for 10s.'
              runbook_url: docs/runbook.md#rocketmqdlqrecoverypaused
          - exp_labels: {severity: critical, cluster: main, group: ORDER}
            exp_annotations:
              summary: Automatic recovery of a critical group has stopped.
              description: 'ORDER on main: nothing has been resent for 10s.'
              runbook_url: docs/runbook.md#rocketmqdlqrecoverypaused

  - name: the first letter of a group fires
    interval: 1m
    input_series:
      - series: rocketmq_dlq_manual_messages{cluster="main", group="ORDER"}
        values: _ 1x6
      - series: rocketmq_dlq_last_manual_timestamp_seconds{cluster="main", group="ORDER"}
        values: _ 55x6
    alert_rule_test:
      - {alertname: RocketMQDLQManualHandling, eval_time: 0m, exp_alerts: []}
      - alertname: RocketMQDLQManualHandling
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main, group: ORDER}
            exp_annotations:
              summary: Dead letters need manual handling.
              description: 'ORDER on main: letters awaiting manual handling: 1.'
              runbook_url: docs/runbook.md#rocketmqdlqmanualhandling
          - exp_labels: {severity: critical, cluster: main, group: ORDER}
            exp_annotations:
              summary: A new dead letter needs manual handling.
              description: 'ORDER on main: letters awaiting manual handling: 1.'
              runbook_url: docs/runbook.md#rocketmqdlqmanualhandling
      - alertname: RocketMQDLQManualHandling
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main, group: ORDER}
            exp_annotations:
              summary: Dead letters need manual handling.
              description: 'ORDER on main: letters awaiting manual handling: 1.'
              runbook_url: docs/runbook.md#rocketmqdlqmanualhandling

  - name: a stopped archive fires while it lasts, and a loss for one cooldown
    interval: 1m
    input_series:
      - series: rocketmq_dlq_archive_stopped{cluster="main", group="ORDER"}
        values: 0 1 0x130
      - series: rocketmq_dlq_last_lost_timestamp_seconds{cluster="main", group="ORDER"}
        values: _x3 180x127
    alert_rule_test:
      - {alertname: RocketMQDLQArchiveIncomplete, eval_time: 0m, exp_alerts: []}
      - alertname: RocketMQDLQArchiveIncomplete
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main, group: ORDER}
            exp_annotations:
              summary: Dead letters are missing from the archive.
              description: 'ORDER on main: the archive is full, a queue is unreadable, or records expired unread.'
              runbook_url: docs/runbook.md#rocketmqdlqarchiveincomplete
      - {alertname: RocketMQDLQArchiveIncomplete, eval_time: 2m, exp_alerts: []}
      - alertname: RocketMQDLQArchiveIncomplete
        eval_time: 122m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main, group: ORDER}
            exp_annotations:
              summary: Dead letters are missing from the archive.
              description: 'ORDER on main: the archive is full, a queue is unreadable, or records expired unread.'
              runbook_url: docs/runbook.md#rocketmqdlqarchiveincomplete
      - {alertname: RocketMQDLQArchiveIncomplete, eval_time: 123m, exp_alerts: []}

  - name: an unreachable broker is a warning, and an unreachable cluster is critical
    interval: 1m
    input_series:
      - series: rocketmq_dlq_broker_up{cluster="main", broker="a"}
        values: 1 0x20
      - series: rocketmq_dlq_broker_up{cluster="main", broker="b"}
        values: 1x9 0x11
      - series: rocketmq_dlq_up{cluster="main"}
        values: 1x9 0x11
    alert_rule_test:
      - {alertname: RocketMQDLQBlind, eval_time: 5m, exp_alerts: []}
      - alertname: RocketMQDLQBlind
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main}
            exp_annotations:
              summary: A broker cannot be read.
              description: 'Dead letters on part of cluster main are not detected.'
              runbook_url: docs/runbook.md#rocketmqdlqblind
      - alertname: RocketMQDLQBlind
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main}
            exp_annotations:
              summary: A broker cannot be read.
              description: 'Dead letters on part of cluster main are not detected.'
              runbook_url: docs/runbook.md#rocketmqdlqblind
          - exp_labels: {severity: critical, cluster: main}
            exp_annotations:
              summary: A cluster cannot be read.
              description: 'Dead letters on cluster main are not detected.'
              runbook_url: docs/runbook.md#rocketmqdlqblind

  - name: an unavailable store fires once for all replicas, and ends when its replica is replaced
    interval: 1m
    input_series:
      - series: rocketmq_dlq_store_up{instance="a"}
        values: 1 0x5 stale
      - series: rocketmq_dlq_store_up{instance="b"}
        values: 1 0x2 1x4
    alert_rule_test:
      - {alertname: DLQWardenStoreUnavailable, eval_time: 1m, exp_alerts: []}
      - alertname: DLQWardenStoreUnavailable
        eval_time: 5m
        exp_alerts:
          - &store_warning
            exp_labels: {severity: warning}
            exp_annotations:
              summary: dlq-warden cannot use its store.
              description: Dead letters are counted, but none is archived or resent.
              runbook_url: docs/runbook.md#dlqwardenstoreunavailable
      - alertname: DLQWardenStoreUnavailable
        eval_time: 6m
        exp_alerts:
          - *store_warning
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: dlq-warden still cannot use its store.
              description: Dead letters are counted, but none is archived or resent.
              runbook_url: docs/runbook.md#dlqwardenstoreunavailable
      - {alertname: DLQWardenStoreUnavailable, eval_time: 7m, exp_alerts: []}

  - name: dlq-warden is down when its last replica is
    interval: 1m
    input_series:
      - series: rocketmq_dlq_build_info{instance="a"}
        values: 1 stale
      - series: rocketmq_dlq_build_info{instance="b"}
        values: 1x9 stale
    alert_rule_test:
      - {alertname: DLQWardenDown, eval_time: 14m, exp_alerts: []}
      - alertname: DLQWardenDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: dlq-warden is down.
              description: 'No replica can be scraped, so the dead-letter queues are not monitored.'
              runbook_url: docs/runbook.md#dlqwardendown

  - name: a channel that keeps failing or drops a notification fires, and one with a transient failure does not
    interval: 1m
    input_series:
      - series: rocketmq_dlq_notifications_total{channel="dead", outcome="failed"}
        values: 0+1x10
      - series: rocketmq_dlq_notifications_total{channel="dead", outcome="sent"}
        values: 0x10
      - series: rocketmq_dlq_notifications_total{channel="transient", outcome="failed"}
        values: 0 1x9
      - series: rocketmq_dlq_notifications_total{channel="transient", outcome="sent"}
        values: 0 0 1x8
      - series: rocketmq_dlq_notifications_total{channel="drops", outcome="dropped"}
        values: 0 1x9
      - series: rocketmq_dlq_notifications_total{channel="drops", outcome="sent"}
        values: 0+1x10
    alert_rule_test:
      - {alertname: DLQWardenNoticesFailing, eval_time: 5m, exp_alerts: []}
      - alertname: DLQWardenNoticesFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, channel: dead}
            exp_annotations:
              summary: dlq-warden cannot deliver its notifications.
              description: 'Notifications to channel dead are not being delivered.'
              runbook_url: docs/runbook.md#dlqwardennoticesfailing
          - exp_labels: {severity: critical, channel: drops}
            exp_annotations:
              summary: dlq-warden cannot deliver its notifications.
              description: 'Notifications to channel drops are not being delivered.'
              runbook_url: docs/runbook.md#dlqwardennoticesfailing

  - name: alerts on rocketmq_message_accumulation keep working
    interval: 1m
    input_series:
      - series: rocketmq_dlq_backlog_messages{cluster="main", group="ORDER_CONSUMER_GROUP"}
        values: 101
    promql_expr_test:
      - expr: rocketmq_message_accumulation{queue="%DLQ%ORDER_CONSUMER_GROUP"} > 100
        eval_time: 0m
        exp_samples:
          - labels: rocketmq_message_accumulation{cluster="main", group="ORDER_CONSUMER_GROUP", queue="%DLQ%ORDER_CONSUMER_GROUP"}
            value: 101
