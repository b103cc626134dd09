apiVersion: 1

providers:
  - name: inferbus
    type: file
    options:
      path: /etc/grafana/dashboards
