# Copy this into Grafana's provisioning/dashboards/, and the JSON files to `path`.
apiVersion: 1
providers:
  - name: dlq-warden
    folder: RocketMQ
    type: file
    options:
      path: /var/lib/grafana/dashboards/dlq-warden
