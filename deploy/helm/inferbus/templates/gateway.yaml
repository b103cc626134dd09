{{- $gateway := list $ "gateway" -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "inferbus.metadata" $gateway | nindent 2 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  selector:
    matchLabels: {{- include "inferbus.selector" $gateway | nindent 6 }}
  template:
    metadata:
      labels: {{- include "inferbus.selector" $gateway | nindent 8 }}
      annotations: {{- toYaml .Values.gateway.podAnnotations | nindent 8 }}
    spec:
      {{- include "inferbus.pod" $gateway | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.gateway.drainSeconds 15 }}
      containers:
        - name: gateway
          command: [inferbus, gateway]
          args:
            # Every gateway sees the same models, so one broken model would take them all out of the service.
            - --strict-readiness=false
            {{- if and (eq .Values.autoscaling.mode "keda") (not .Values.autoscaling.minWorkers) }}
            - --min-workers=0
            {{- end }}
            {{- if .Values.gateway.requireKeys }}
            - --require-keys=true
            {{- end }}
            {{- if .Values.gateway.tlsSecret }}
            {{- range list "http" "grpc" }}
            - --{{ . }}-use-ssl=true
            - --{{ . }}-server-cert=/tls/tls.crt
            - --{{ . }}-server-key=/tls/tls.key
            {{- if $.Values.gateway.mutualTls }}
            - --{{ . }}-use-ssl-mutual=true
            - --{{ . }}-root-cert=/tls/ca.crt
            {{- end }}
            {{- end }}
            {{- else if .Values.gateway.mutualTls }}
            {{- fail "gateway.mutualTls needs gateway.tlsSecret" }}
            {{- end }}
            {{- range .Values.gateway.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
            - { name: metrics, containerPort: 8002 }
            - { name: health, containerPort: 8003 }
          # New connections still arrive until every node has heard that the pod is going.
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] }
          {{- include "inferbus.server" $gateway | nindent 10 }}
            {{- if .Values.gateway.tlsSecret }}
            - { name: tls, mountPath: /tls, readOnly: true }
            {{- end }}
      volumes:
        {{- include "inferbus.serverVolumes" . | nindent 8 }}
        {{- with .Values.gateway.tlsSecret }}
        - { name: tls, secret: { secretName: {{ . | quote }} } }
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "inferbus.metadata" $gateway | nindent 2 }}
  annotations: {{- toYaml .Values.gateway.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.gateway.service.type }}
  selector: {{- include "inferbus.selector" $gateway | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.gateway.service.httpPort }}, targetPort: http }
    - { name: grpc, port: {{ .Values.gateway.service.grpcPort }}, targetPort: grpc }
{{- if gt (int .Values.gateway.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "inferbus.metadata" $gateway | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "inferbus.selector" $gateway | nindent 6 }}
{{- end }}
