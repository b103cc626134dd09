{{- $metrics := list $ "metrics" -}}
# A service of its own, so that a load balancer does not publish the metrics.
apiVersion: v1
kind: Service
metadata:
  {{- include "inferbus.metadata" $metrics | nindent 2 }}
  {{- if not .Values.metrics.serviceMonitor }}
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "8002"
  {{- end }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "inferbus.selector" (list $ "gateway") | nindent 4 }}
  ports:
    - { name: metrics, port: 8002, targetPort: metrics }
{{- if .Values.metrics.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "inferbus.metadata" $metrics | nindent 2 }}
    {{- with .Values.metrics.serviceMonitorLabels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "inferbus.selector" $metrics | nindent 6 }}
  endpoints:
    - { port: metrics, interval: {{ .Values.metrics.interval }} }
{{- end }}
