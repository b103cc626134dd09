{{/* A StatefulSet's name must end by 52 characters, and the longest suffix of one is "-redis". */}}
{{- define "inferbus.name" -}}
{{- ternary .Release.Name (printf "%s-inferbus" .Release.Name) (contains "inferbus" .Release.Name) | trunc 45 | trimSuffix "-" -}}
{{- end }}

{{- define "inferbus.secret" -}}
{{- .Values.existingSecret | default (print (include "inferbus.name" .) "-secrets") -}}
{{- end }}

{{- define "inferbus.natsUsers" -}}
gateway worker operator producer{{ range .Values.nats.producers | uniq }} producer-{{ . }}{{ end }}
{{- end }}

{{/* Those below take (list $ COMPONENT). */}}

{{- define "inferbus.selector" -}}
app.kubernetes.io/name: inferbus
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "inferbus.metadata" -}}
{{- $ := first . -}}
name: {{ include "inferbus.name" $ }}-{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "inferbus.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{- define "inferbus.pod" -}}
{{- $ := first . -}}
automountServiceAccountToken: false
# The variables of a service called inferbus-nats would be read as settings.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick (get $.Values (last .)) "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
{{- if $value }}
{{ toYaml (dict $key $value) }}
{{- end }}
{{- end }}
{{- end }}

{{- define "inferbus.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end }}

{{- define "inferbus.image" -}}
{{- $ := first . -}}
{{- $tag := (get $.Values (last .)).imageTag | default $.Values.image.tag | default $.Chart.AppVersion -}}
image: {{ printf "%s:%s" $.Values.image.repository $tag | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
{{ include "inferbus.confined" $ }}
{{- end }}

{{- define "inferbus.fromSecret" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: { name: {{ index . 1 | quote }}, key: {{ index . 2 }} }
{{- end }}

{{/* What a gateway's container and a worker's have in common. Passwords are variables, since a model can read files. */}}
{{- define "inferbus.server" -}}
{{- $ := first . -}}
{{- $role := last . -}}
{{- $own := get $.Values $role -}}
{{ include "inferbus.image" . }}
resources: {{- toYaml $own.resources | nindent 2 }}
livenessProbe:
  httpGet: { path: /v2/health/live, port: health }
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: { path: /v2/health/ready, port: health }
  periodSeconds: 2
  timeoutSeconds: 5
env:
  - { name: INFERBUS_HEALTH_ADDRESS, value: 0.0.0.0 }
  - { name: INFERBUS_HEALTH_PORT, value: "8003" }
  - { name: INFERBUS_EXIT_TIMEOUT_SECS, value: {{ $own.drainSeconds | quote }} }
  {{- with $.Values.nats.urlSecret }}
  {{- include "inferbus.fromSecret" (list "INFERBUS_NATS" . $role) | nindent 2 }}
  {{- else }}
  {{- include "inferbus.fromSecret" (list "NATS_PASSWORD" (include "inferbus.secret" $) (print "nats-" $role)) | nindent 2 }}
  - { name: INFERBUS_NATS, value: "nats://{{ $role }}:$(NATS_PASSWORD)@{{ include "inferbus.name" $ }}-nats:4222" }
  {{- end }}
  {{- with $.Values.redis.urlSecret }}
  {{- include "inferbus.fromSecret" (list "INFERBUS_REDIS" . "url") | nindent 2 }}
  {{- else }}
  {{- include "inferbus.fromSecret" (list "REDIS_PASSWORD" (include "inferbus.secret" $) "redis") | nindent 2 }}
  - { name: INFERBUS_REDIS, value: "redis://:$(REDIS_PASSWORD)@{{ include "inferbus.name" $ }}-redis:6379" }
  {{- end }}
  {{- with $own.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
volumeMounts:
  - { name: tmp, mountPath: /tmp }
  - { name: home, mountPath: /home/inferbus }
  {{- if $.Values.brokerFilesSecret }}
  - { name: brokers, mountPath: /brokers, readOnly: true }
  {{- end }}
{{- end }}

{{- define "inferbus.serverVolumes" -}}
- { name: tmp, emptyDir: {} }
- { name: home, emptyDir: {} }
{{- with .Values.brokerFilesSecret }}
- { name: brokers, secret: { secretName: {{ . | quote }} } }
{{- end }}
{{- end }}
