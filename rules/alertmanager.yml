# Hands the alerts of dlq-warden.rules.yml to dlq-warden, whose escalations send warnings to chat and critical alerts to
# the phone. Set `builtin_alerts: off` there, and change the two addresses below.
route:
  receiver: dlq-warden
  # Both severities of an alert share a group, so that the end of an inhibited warning is still reported.
  group_by: [alertname, cluster, group]
  group_wait: 10s
  group_interval: 30s
  repeat_interval: 2h
  routes:
    - matchers: ['alertname =~ "DLQWardenDown|DLQWardenNoticesFailing"']
      receiver: independent

inhibit_rules:
  - source_matchers: ['severity = "critical"']
    target_matchers: ['severity = "warning"']
    equal: [alertname, cluster, group]

receivers:
  - name: dlq-warden
    webhook_configs:
      - url: http://127.0.0.1:5558/api/v1/alertmanager
        send_resolved: true
        http_config:
          authorization:
            # An operator's token.
            credentials_file: /etc/alertmanager/dlq-warden-token

  # Anything that works while dlq-warden does not: email, PagerDuty, or a chat relay such as this one.
  - name: independent
    webhook_configs:
      - url: http://127.0.0.1:8060/dingtalk/ops/send
