apiVersion: 1
providers:
  - {name: Refab, type: file, options: {path: /etc/grafana/dashboards}}
