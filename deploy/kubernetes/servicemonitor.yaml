apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: dlq-warden
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: dlq-warden}
  endpoints:
    - port: http
      interval: 30s
      honorLabels: true # `cluster` means the RocketMQ cluster
