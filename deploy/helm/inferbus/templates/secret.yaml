{{- if not (or .Values.existingSecret (and .Values.nats.urlSecret .Values.redis.urlSecret)) }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "inferbus.secret" .)).data | default dict }}
{{- $keys := list "redis" "storage-key" }}
{{- range splitList " " (include "inferbus.natsUsers" .) }}
{{- $keys = append $keys (print "nats-" .) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "inferbus.metadata" (list $ "secrets") | nindent 2 }}
  annotations:
    # The volumes outlive the release, and cannot be read without their key.
    helm.sh/resource-policy: keep
data:
  {{- range $keys }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
