apiVersion: 1
providers:
  - name: tokamak
    type: file
    options:
      path: /etc/grafana/dashboards
