{{- $scaling := .Values.autoscaling }}
{{- if and .Values.server.enabled (ne $scaling.kind "none") }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
{{- $name := include "ortserve.name" . }}
{{- $behavior := dict "scaleDown" (dict "stabilizationWindowSeconds" $scaling.scaleDownSeconds) }}
{{- if eq $scaling.kind "hpa" }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- include "ortserve.labels" . | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ int $scaling.minReplicas }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  behavior: {{ toJson $behavior }}
  metrics:
    - type: Pods
      pods:
        metric: {name: ortserve_load}
        target: {type: AverageValue, averageValue: {{ mulf $scaling.targetLoad 1000 | int }}m}
{{- else }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels: {{- include "ortserve.labels" . | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{ toJson $behavior }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaling.kind keda needs autoscaling.prometheusUrl" $scaling.prometheusUrl | quote }}
        # The second half leaves out pods that have gone within the minute.
        query: {{ printf "sum(avg_over_time(ortserve_load{%[1]s}[1m]) and ortserve_load{%[1]s})" (include "ortserve.series" .) | quote }}
        threshold: {{ toJson $scaling.targetLoad | quote }}
        # Missing metrics must not read as no load.
        ignoreNullValues: "false"
{{- end }}
{{- end }}
