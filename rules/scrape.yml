# Copy these into prometheus.yml. Paths are relative to that file.
rule_files:
  - dlq-warden.rules.yml

scrape_configs:
  - job_name: dlq-warden
    scrape_interval: 15s
    # Keeps dlq-warden's `cluster` and `group` if your targets have labels of those names.
    honor_labels: true
    static_configs:
      # Every replica, not their load balancer. /metrics needs no token.
      - targets: [127.0.0.1:5558]

alerting:
  alertmanagers:
    - static_configs:
        - targets: [127.0.0.1:9093]
