{{- $worker := list $ "worker" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "inferbus.metadata" $worker | nindent 2 }}
  annotations: {{- toYaml .Values.serviceAccount.annotations | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "inferbus.metadata" $worker | nindent 2 }}
spec:
  {{- if eq .Values.autoscaling.mode "none" }}
  replicas: {{ .Values.worker.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "inferbus.selector" $worker | nindent 6 }}
  template:
    metadata:
      labels: {{- include "inferbus.selector" $worker | nindent 8 }}
      annotations: {{- toYaml .Values.worker.podAnnotations | nindent 8 }}
    spec:
      {{- include "inferbus.pod" $worker | nindent 6 }}
      serviceAccountName: {{ include "inferbus.name" . }}-worker
      # The pod's first process then reaps whatever models leave behind.
      shareProcessNamespace: true
      terminationGracePeriodSeconds: {{ add .Values.worker.drainSeconds 20 }}
      containers:
        - name: worker
          command: [inferbus, worker]
          args:
            - --exit-on-error=false
            {{- if or .Values.repository.urls .Values.repository.existingClaim }}
            - --model-control-mode={{ .Values.repository.controlMode }}
            {{- end }}
            {{- range .Values.repository.urls }}
            - {{ print "--model-repository=" . | quote }}
            {{- end }}
            {{- if .Values.repository.existingClaim }}
            - --model-repository=/models
            {{- end }}
            {{- with .Values.worker.labels }}
            {{- $pairs := list }}
            {{- range $key, $value := . }}
            {{- $pairs = append $pairs (printf "%s=%v" $key $value) }}
            {{- end }}
            - {{ print "--labels=" (join "," $pairs) | quote }}
            {{- end }}
            {{- with .Values.worker.modelMemory }}
            - {{ print "--model-memory=" . | quote }}
            {{- end }}
            {{- range .Values.worker.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          ports:
            - { name: health, containerPort: 8003 }
          {{- with .Values.repository.credentialsSecret }}
          envFrom:
            - secretRef: { name: {{ . | quote }} }
          {{- end }}
          {{- include "inferbus.server" $worker | nindent 10 }}
            {{- if .Values.repository.existingClaim }}
            - { name: models, mountPath: /models, readOnly: true }
            {{- end }}
      volumes:
        {{- include "inferbus.serverVolumes" . | nindent 8 }}
        {{- with .Values.repository.existingClaim }}
        - { name: models, persistentVolumeClaim: { claimName: {{ . | quote }}, readOnly: true } }
        {{- end }}
