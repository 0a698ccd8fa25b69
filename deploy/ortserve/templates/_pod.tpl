{{/* What the server's pods and the bulk pods share. */}}

{{- define "ortserve.pod" -}}
serviceAccountName: {{ include "ortserve.name" . }}
automountServiceAccountToken: false
# A Service named ortserve would otherwise set ORTSERVE_PORT.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
  fsGroupChangePolicy: OnRootMismatch
  {{- with .Values.podSecurityContext }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- range $field := list "runtimeClassName" "priorityClassName" "nodeSelector" "affinity" }}
{{- with get $.Values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- $tolerations := .Values.tolerations }}
{{- if .Values.gpu.count }}
{{- /* A node with MIG slices or shared GPUs is still tainted nvidia.com/gpu. */}}
{{- range list "nvidia.com/gpu" .Values.gpu.resource | uniq }}
{{- $tolerations = append $tolerations (dict "key" . "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
{{- end }}
{{- with $tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.bucket.url }}
{{- $url := regexSplit "://" . 2 }}
{{- $backend := get (dict "s3" "s3" "gs" "gcs" "az" "azureblob") (first $url) }}
initContainers:
  - name: fetch
    image: {{ quote $.Values.bucket.image }}
    # A misspelt folder copies nothing and must fail. A second run must not.
    command: [rclone, copy, --verbose, --error-on-no-transfer, --ignore-times]
    args: {{ include "ortserve.literal" (list (printf ":%s,env_auth:%s" $backend (last $url)) "/models") }}
    env:
      - {name: HOME, value: /tmp}
    {{- with $.Values.bucket.secret }}
    envFrom:
      - secretRef:
          name: {{ quote . }}
    {{- end }}
    resources: {{- toYaml $.Values.resources | nindent 6 }}
    {{- include "ortserve.confinement" $ | nindent 4 }}
    volumeMounts:
      - {name: models, mountPath: /models}
      - {name: tmp, mountPath: /tmp}
{{- end }}
{{- end }}

{{- define "ortserve.confinement" -}}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{- define "ortserve.container" -}}
{{- $tag := .Values.image.tag | default (printf "%s%s" .Chart.AppVersion (empty .Values.gpu.count | ternary "" "-cuda")) -}}
{{- $resources := deepCopy .Values.resources -}}
{{- with .Values.gpu.count }}{{ $_ := set $resources.limits $.Values.gpu.resource . }}{{ end -}}
image: {{ printf "%s:%s" .Values.image.repository $tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{- toYaml $resources | nindent 2 }}
{{- with .Values.envSecret }}
envFrom:
  - secretRef:
      name: {{ quote . }}
{{- end }}
{{ include "ortserve.confinement" . }}
{{- end }}

{{/* Flags that `serve` and `predict` both take. */}}
{{- define "ortserve.deviceFlags" -}}
- --device={{ empty .Values.gpu.count | ternary "cpu" "cuda" }}
- --precision={{ .Values.precision }}
{{- with .Values.workers }}
- --workers={{ int . }}
{{- end }}
{{- end }}

{{- define "ortserve.env" -}}
{{- $env := merge (deepCopy .Values.env) (dict "ORTSERVE_CACHE" "/cache/ortserve" "HF_HOME" "/cache/huggingface") -}}
{{- range $name, $value := $env }}
- name: {{ quote $name }}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
{{- end }}
{{- range $name, $source := dict "ORTSERVE_API_KEY" .Values.apiKey "HF_TOKEN" .Values.hubToken }}
{{- if $source.secret }}
- name: {{ $name }}
  valueFrom:
    secretKeyRef:
      name: {{ quote $source.secret }}
      key: {{ quote $source.key }}
{{- end }}
{{- end }}
{{- end }}

{{- define "ortserve.mounts" -}}
- {name: tmp, mountPath: /tmp}
- {name: cache, mountPath: /cache}
{{- if or .Values.modelVolume .Values.bucket.url }}
- {name: models, mountPath: /models, readOnly: true}
{{- end }}
{{- end }}

{{- define "ortserve.volumes" -}}
{{- if and .Values.modelVolume .Values.bucket.url }}
{{- fail "modelVolume and bucket.url would both fill /models: set one" }}
{{- end }}
{{- $empty := dict "emptyDir" dict -}}
- {name: tmp, emptyDir: {}}
- {{ merge (dict "name" "cache") (.Values.cacheVolume | default $empty) | toJson }}
{{- if or .Values.modelVolume .Values.bucket.url }}
- {{ merge (dict "name" "models") (.Values.modelVolume | default $empty) | toJson }}
{{- end }}
{{- end }}

{{/* A string or a list of them, kept from Kubernetes' expansion of $(NAME). */}}
{{- define "ortserve.literal" -}}
{{ toJson . | replace "$" "$$" }}
{{- end }}

{{/* The bytes in a quantity such as 1.5Gi. */}}
{{- define "ortserve.bytes" -}}
{{- $units := dict "M" 1000000 "G" 1000000000 "T" 1000000000000 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{ mulf (regexFind "^[0-9.]+" .) (get $units (regexFind "[MGT]i?" .)) | int64 }}
{{- end }}
