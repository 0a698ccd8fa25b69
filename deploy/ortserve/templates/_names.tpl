{{/* Short enough to take a suffix, and a Job's index after that. */}}
{{- define "ortserve.name" -}}
{{- $name := contains "ortserve" .Release.Name | ternary .Release.Name (printf "%s-ortserve" .Release.Name) | replace "." "-" -}}
{{- if regexMatch "^[0-9]" $name }}{{ $name = printf "ortserve-%s" .Release.Name | replace "." "-" }}{{ end -}}
{{- if gt (len $name) 40 }}{{ $name = printf "%s-%s" (trunc 33 $name) (sha256sum $name | trunc 6) }}{{ end -}}
{{- $name -}}
{{- end }}

{{- define "ortserve.releaseLabels" -}}
app.kubernetes.io/name: ortserve
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{/* The component keeps the Service from sending requests to a bulk pod. */}}
{{- define "ortserve.serverLabels" -}}
{{ include "ortserve.releaseLabels" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "ortserve.labels" -}}
{{ include "ortserve.releaseLabels" . }}
app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* This release's series in Prometheus. */}}
{{- define "ortserve.series" -}}
namespace="{{ .Release.Namespace }}", job="{{ include "ortserve.name" . }}"
{{- end }}
