groups:
  - name: inferbus
    rules:
      - alert: InferbusGatewayDown
        expr: up{job="inferbus"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The gateway at {{ $labels.instance }} does not answer."
      - alert: InferbusModelNotReady
        expr: min by (model) (inferbus_model_ready) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "No worker can answer for {{ $labels.model }}. `inferbus status` says why."
      - alert: InferbusRedisRefusesWrites
        expr: max(inferbus_redis_refuses_writes) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Redis refuses writes, so no model, worker or key can be added. The gateways' logs say why."
      - alert: InferbusRequestsFailing
        expr: |
          sum by (model) (rate(nv_inference_request_failure{reason=~"BACKEND|REJECTED"}[5m]))
            > 0.05 * sum by (model) (rate(nv_inference_request_success[5m]))
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} fails more than one request for every twenty that it answers."
      - alert: InferbusQueueStalled
        expr: max by (model) (inferbus_queue_age_seconds) > 30
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "A request for {{ $labels.model }} has been in its queue for over 30 s. Add workers."
      - alert: InferbusInstancesRestarting
        expr: sum by (model) (increase(inferbus_restarts_total[10m])) >= 3
        labels: { severity: warning }
        annotations:
          summary: "The processes of {{ $labels.model }} keep dying. See the workers' logs."
      - alert: InferbusRedeliveries
        expr: sum by (model) (rate(inferbus_redeliveries_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Requests for {{ $labels.model }} keep being run again. Workers, or their links to NATS, are failing."
      - alert: InferbusGpuMemoryFull
        expr: max by (gpu_uuid) (nv_gpu_memory_used_bytes / nv_gpu_memory_total_bytes) > 0.97
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "GPU {{ $labels.gpu_uuid }} has no room for a reload."
      - alert: InferbusDrift
        expr: max by (model, side, tensor) (inferbus_drift_score) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.side }} {{ $labels.tensor }} of {{ $labels.model }} has moved from its baseline."
