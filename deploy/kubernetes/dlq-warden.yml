# Each key of the Secret `dlq-warden` can be used here as a variable.
listen: 0.0.0.0:5558
clusters:
  - name: default
    namesrv: [rocketmq-namesrv:9876]
