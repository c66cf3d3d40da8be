apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: tokamak
spec:
  selector:
    matchLabels: {app: tokamak}
  podMetricsEndpoints:
    - {port: http, path: /metrics, interval: 5s}
