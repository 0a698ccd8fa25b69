{{- define "ortserve.jobSpec" -}}
{{- $bulk := .Values.bulk }}
{{- if not (and $bulk.volume $bulk.input $bulk.output) }}
{{- fail "bulk.enabled needs bulk.volume, bulk.input and bulk.output" }}
{{- end }}
{{- if and (not $bulk.model) (ne (len .Values.models) 1) }}
{{- fail "bulk.model must say which of the models to run" }}
{{- end }}
{{- $labels := merge (dict "app.kubernetes.io/component" "bulk") (include "ortserve.releaseLabels" . | fromYaml) .Values.podLabels }}
{{- $values := deepCopy .Values }}
{{- if $bulk.merge }}
{{- /* Merging needs neither a GPU nor the models. */}}
{{- $_ := set $values.gpu "count" 0 }}
{{- $_ = set $values.bucket "url" "" }}
{{- if and .Values.gpu.count (not .Values.image.tag) }}{{ $_ = set $values.image "tag" (printf "%s-cuda" .Chart.AppVersion) }}{{ end }}
{{- end }}
{{- $pod := dict "Values" $values "Release" .Release "Chart" .Chart }}
{{- $pods := $bulk.merge | ternary 1 (int $bulk.shards) -}}
completionMode: Indexed
completions: {{ $pods }}
parallelism: {{ min $pods ($bulk.parallelism | default $pods) }}
backoffLimitPerIndex: {{ int $bulk.retries }}
# A shard's progress is locked, so its replacement waits until the old pod has gone.
podReplacementPolicy: Failed
podFailurePolicy:
  rules:
    - action: Ignore
      onPodConditions:
        - {type: DisruptionTarget, status: "True"}
template:
  metadata:
    labels: {{- toYaml $labels | nindent 6 }}
    {{- with .Values.podAnnotations }}
    annotations: {{- toYaml . | nindent 6 }}
    {{- end }}
  spec:
    restartPolicy: Never
    {{- include "ortserve.pod" $pod | nindent 4 }}
    containers:
      - name: bulk
        {{- include "ortserve.container" $pod | nindent 8 }}
        workingDir: /data
        args:
          {{- if $bulk.merge }}
          - merge
          {{- else }}
          - predict
          - --shard=$(JOB_COMPLETION_INDEX)/{{ $pods }}
          {{- include "ortserve.deviceFlags" . | nindent 10 }}
          {{- range concat $bulk.args (list ($bulk.model | default (first .Values.models)) (print "--input=" $bulk.input)) }}
          - {{ include "ortserve.literal" . }}
          {{- end }}
          {{- end }}
          - {{ include "ortserve.literal" (print "--output=" $bulk.output) }}
        env: {{- include "ortserve.env" $pod | trim | nindent 10 }}
        volumeMounts:
          {{- include "ortserve.mounts" $pod | nindent 10 }}
          - {name: data, mountPath: /data}
    volumes:
      {{- include "ortserve.volumes" $pod | nindent 6 }}
      - {{ merge (dict "name" "data") $bulk.volume | toJson }}
{{- end }}

{{- if .Values.bulk.enabled }}
{{- $spec := include "ortserve.jobSpec" . }}
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be edited, so a change makes another one.
  name: {{ include "ortserve.name" . }}-{{ .Values.bulk.merge | ternary "merge" "bulk" }}-{{ sha256sum $spec | trunc 6 }}
  labels: {{- include "ortserve.labels" . | nindent 4 }}
spec: {{- $spec | nindent 2 }}
{{- end }}
