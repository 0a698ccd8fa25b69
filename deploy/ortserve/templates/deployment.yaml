{{- if .Values.server.enabled }}
{{- $server := .Values.server }}
{{- $limit := include "ortserve.bytes" .Values.resources.limits.memory | int64 }}
{{- $memory := div $limit 4 }}
{{- with $server.memory }}{{ $memory = include "ortserve.bytes" . | int64 }}{{ end }}
{{- if ge $memory $limit }}
{{- fail (printf "server.memory (%s) must be below resources.limits.memory (%s), which also holds the models" $server.memory .Values.resources.limits.memory) }}
{{- end }}
{{- if and $server.modelMemory (not .Values.gpu.count) }}
{{- $models := mul (include "ortserve.bytes" $server.modelMemory | int64) (max 1 .Values.workers) }}
{{- if ge (add $models $memory) $limit }}
{{- fail (printf "server.modelMemory (%s) for each worker and server.memory must together be below resources.limits.memory (%s)" $server.modelMemory .Values.resources.limits.memory) }}
{{- end }}
{{- end }}
{{- /* In brackets, as an upgrade with --reuse-values may lack them. */}}
{{- $grpc := (.Values.grpc).enabled }}
{{- $tls := (.Values.tls).secret }}
{{- $clientCa := ((.Values.tls).clientCa).secret }}
{{- if and $clientCa (not $tls) }}
{{- fail "tls.clientCa.secret needs tls.secret" }}
{{- end }}
{{- /* The kubelet has no client certificate. */}}
{{- $probed := "port: http" }}
{{- if $clientCa }}{{ $probed = "port: metrics" }}{{ else if $tls }}{{ $probed = "port: http, scheme: HTTPS" }}{{ end }}
{{- $drain := max $server.drainSeconds (divf $server.deadlineMs 1000 | ceil) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "ortserve.name" . }}
  labels: {{- include "ortserve.labels" . | nindent 4 }}
spec:
  {{- if eq .Values.autoscaling.kind "none" }}
  replicas: {{ int $server.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $server.startupSeconds 600 }}
  strategy:
    rollingUpdate: {{- toYaml $server.rollingUpdate | nindent 6 }}
  selector:
    matchLabels: {{- include "ortserve.serverLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "ortserve.serverLabels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "ortserve.pod" . | nindent 6 }}
      # The pause, the last request's deadline, and time for the workers to leave.
      terminationGracePeriodSeconds: {{ add $server.preStopSeconds $drain 10 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "ortserve.serverLabels" . | nindent 14 }}
      containers:
        - name: server
          {{- include "ortserve.container" . | nindent 10 }}
          args:
            - serve
            - --host=0.0.0.0
            - --port=8000
            - --metrics-port=9090
            {{- if $grpc }}
            - --grpc-port=8001
            {{- end }}
            {{- if $tls }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- end }}
            {{- if $clientCa }}
            - --tls-client-ca=/tls/client-ca.crt
            {{- end }}
            - --deadline-ms={{ toJson $server.deadlineMs }}
            - --shutdown-delay={{ int $server.preStopSeconds }}
            - --memory={{ div $memory 1048576 }}MiB
            - --log-format={{ $server.logFormat }}
            {{- range $flag, $size := dict "model-memory" $server.modelMemory "cache-size" $server.cacheSize }}
            {{- with $size }}
            - --{{ $flag }}={{ include "ortserve.bytes" . }}
            {{- end }}
            {{- end }}
            {{- range $flag, $on := dict "keep-going" $server.keepGoing "watch" $server.watch "allow-bucket-code" $server.allowBucketCode }}
            {{- if $on }}
            - --{{ $flag }}
            {{- end }}
            {{- end }}
            {{- include "ortserve.deviceFlags" . | nindent 12 }}
            {{- range concat $server.args .Values.models }}
            - {{ include "ortserve.literal" . }}
            {{- end }}
          env: {{- include "ortserve.env" . | trim | nindent 12 }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9090}
            {{- if $grpc }}
            - {name: grpc, containerPort: 8001}
            {{- end }}
          startupProbe:
            httpGet: {path: /v2/health/ready, {{ $probed }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div (add $server.startupSeconds 1) 2 }}
          # Overload leaves a pod ready: taking it out would only overload the others.
          readinessProbe:
            httpGet: {path: /v2/health/ready, {{ $probed }}}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          # The server replaces its own workers, so this is the last resort.
          livenessProbe:
            httpGet: {path: /v2/health/live, {{ $probed }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts: {{- include "ortserve.mounts" . | nindent 12 }}
            {{- if $tls }}
            # Whole, since the kubelet never renews a file that is mounted by subPath.
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
      volumes: {{- include "ortserve.volumes" . | nindent 8 }}
        {{- if $tls }}
        - name: tls
          projected:
            sources:
              - secret:
                  name: {{ quote $tls }}
                  items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
              {{- if $clientCa }}
              - secret:
                  name: {{ quote $clientCa }}
                  items: [{key: {{ quote .Values.tls.clientCa.key }}, path: client-ca.crt}]
              {{- end }}
        {{- end }}
{{- if .Values.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "ortserve.name" . }}
  labels: {{- include "ortserve.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "ortserve.serverLabels" . | nindent 6 }}
{{- end }}
{{- end }}
