{{- $worker := list $ "worker" -}}
{{- $name := include "inferbus.name" . -}}
{{- with .Values.autoscaling }}
{{- $targets := dict "inferbus_queue_depth" .requestsPerWorker "inferbus_job_rows_waiting" .jobRowsPerWorker }}
{{- if gt (int .minWorkers) (int .maxWorkers) }}
{{- fail "autoscaling.minWorkers is more than autoscaling.maxWorkers" }}
{{- end }}
{{- if eq .mode "keda" }}
{{- $selector := .selector | default (printf "namespace=%q,service=\"%s-metrics\"" $.Release.Namespace $name) }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "inferbus.metadata" $worker | nindent 2 }}
spec:
  scaleTargetRef: { name: {{ $name }}-worker }
  minReplicaCount: {{ .minWorkers }}
  maxReplicaCount: {{ .maxWorkers }}
  pollingInterval: 5
  cooldownPeriod: {{ .idleSeconds }}
  # Requests wait only for a model that some worker has served.
  initialCooldownPeriod: {{ .firstLoadSeconds }}
  # With no figures, a worker too many is better than none.
  fallback: { failureThreshold: 3, replicas: {{ max 1 .minWorkers }} }
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: { stabilizationWindowSeconds: {{ min .idleSeconds 3600 }} }
  triggers:
    {{- range $metric, $target := $targets }}
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaling.mode=keda needs autoscaling.prometheusUrl" $.Values.autoscaling.prometheusUrl | quote }}
        # A request is in the queue only briefly, so one sample could miss steady traffic.
        query: {{ printf "sum(max by (model) (max_over_time(%s{%s}[1m])))" $metric $selector | quote }}
        threshold: {{ int $target | quote }}
    {{- end }}
{{- else if eq .mode "hpa" }}
{{- if not .minWorkers }}
{{- fail "an HPA cannot scale to zero; set autoscaling.mode=keda, or autoscaling.minWorkers=1" }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "inferbus.metadata" $worker | nindent 2 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-worker }
  minReplicas: {{ .minWorkers }}
  maxReplicas: {{ .maxWorkers }}
  behavior:
    scaleDown: { stabilizationWindowSeconds: {{ min .idleSeconds 3600 }} }
  metrics:
    {{- range $metric, $target := $targets }}
    - type: External
      external:
        metric:
          name: {{ $metric }}
          selector:
            matchLabels: { service: {{ $name }}-metrics }
        target: { type: AverageValue, averageValue: {{ int $target | quote }} }
    {{- end }}
{{- end }}
{{- end }}
