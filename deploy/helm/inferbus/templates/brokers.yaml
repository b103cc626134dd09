{{- range $broker, $port := dict "nats" 4222 "redis" 6379 }}
{{- $own := get $.Values $broker }}
{{- $component := list $ $broker }}
{{- if not $own.urlSecret }}
---
apiVersion: v1
kind: Service
metadata: {{- include "inferbus.metadata" $component | nindent 2 }}
spec:
  selector: {{- include "inferbus.selector" $component | nindent 4 }}
  ports:
    - { name: {{ $broker }}, port: {{ $port }}, targetPort: {{ $broker }} }
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "inferbus.metadata" $component | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ include "inferbus.name" $ }}-{{ $broker }}
  selector:
    matchLabels: {{- include "inferbus.selector" $component | nindent 6 }}
  template:
    metadata:
      labels: {{- include "inferbus.selector" $component | nindent 8 }}
    spec:
      {{- include "inferbus.pod" $component | nindent 6 }}
      {{- if eq $broker "nats" }}
      initContainers:
        - name: setup
          {{- include "inferbus.image" $component | nindent 10 }}
          command: [inferbus, brokers, /secrets, --config-dir=/config, --store-dir=/store]
          args:
            - --encrypt-at-rest={{ $own.encryptAtRest }}
            - --sync-each-write={{ $own.syncEachWrite }}
            {{- range $own.producers }}
            - --producer={{ . }}
            {{- end }}
          resources: {{- toYaml $own.resources | nindent 12 }}
          volumeMounts:
            - { name: secrets, mountPath: /secrets, readOnly: true }
            - { name: config, mountPath: /config }
            - { name: store, mountPath: /store }
      volumes:
        - { name: config, emptyDir: { medium: Memory } }
        - name: secrets
          secret:
            secretName: {{ include "inferbus.secret" $ | quote }}
            items:
              {{- range splitList " " (include "inferbus.natsUsers" $) }}
              - { key: nats-{{ . }}, path: {{ . }}/nats.password }
              {{- end }}
              {{- range list "servers" "gateway" "worker" "operator" }}
              - { key: redis, path: {{ . }}/redis.password }
              {{- end }}
              {{- if $own.encryptAtRest }}
              - { key: storage-key, path: servers/storage.key }
              {{- end }}
      {{- end }}
      containers:
        - name: {{ $broker }}
          image: {{ $own.image | quote }}
          {{- include "inferbus.confined" $ | nindent 10 }}
          resources: {{- toYaml $own.resources | nindent 12 }}
          ports:
            - { name: {{ $broker }}, containerPort: {{ $port }} }
          # Reading a large store takes a while.
          startupProbe: { tcpSocket: { port: {{ $broker }} }, periodSeconds: 2, failureThreshold: 300 }
          readinessProbe: { tcpSocket: { port: {{ $broker }} } }
          livenessProbe: { tcpSocket: { port: {{ $broker }} }, failureThreshold: 6 }
          {{- if eq $broker "nats" }}
          command: [nats-server, --config, /config/nats.conf]
          volumeMounts:
            - { name: config, mountPath: /config, readOnly: true }
          {{- else }}
          command: [redis-server, --dir, /store, --appendonly, "yes", --save, "", --requirepass, $(REDIS_PASSWORD)]
          env:
            {{- include "inferbus.fromSecret" (list "REDIS_PASSWORD" (include "inferbus.secret" $) "redis") | nindent 12 }}
          volumeMounts:
          {{- end }}
            - { name: store, mountPath: /store }
  volumeClaimTemplates:
    - metadata: { name: store }
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $own.storageClassName }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests: { storage: {{ $own.storage | quote }} }
{{- end }}
{{- end }}
{{- if and .Values.redis.networkPolicy (not .Values.redis.urlSecret) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "inferbus.metadata" (list $ "redis") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "inferbus.selector" (list $ "redis") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        {{- range list "gateway" "worker" }}
        - podSelector:
            matchLabels: {{- include "inferbus.selector" (list $ .) | nindent 14 }}
        {{- end }}
{{- end }}
