{{- if .Values.server.enabled }}
{{- $name := include "ortserve.name" . }}
{{- $grpc := .Values.grpc | default dict }}
{{- $plain := empty (.Values.tls).secret }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "ortserve.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "ortserve.serverLabels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http, appProtocol: {{ ternary "http" "https" $plain }}}
    {{- if $grpc.enabled }}
    {{- if eq (int $grpc.port) (int .Values.service.port) }}{{ fail "grpc.port and service.port must differ" }}{{ end }}
    - {name: grpc, port: {{ int $grpc.port }}, targetPort: grpc, appProtocol: {{ ternary "kubernetes.io/h2c" "https" $plain }}}
    {{- end }}
---
# The metrics port takes no key, so it stays off the Service that may face the outside.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-metrics
  labels:
    {{- include "ortserve.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  selector: {{- include "ortserve.serverLabels" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
{{- if $grpc.enabled }}
---
# gRPC keeps one connection. Its clients find every pod here, and balance their calls themselves.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-grpc
  labels: {{- include "ortserve.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "ortserve.serverLabels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 8001, targetPort: grpc}
{{- end }}
{{- $ingresses := dict }}
{{- if .Values.ingress.enabled }}
{{- $_ := required "ingress.enabled needs ingress.host" .Values.ingress.host }}
{{- $_ = set $ingresses "http" .Values.ingress }}
{{- end }}
{{- if ($grpc.ingress).host }}
{{- if not $grpc.enabled }}{{ fail "grpc.ingress.host needs grpc.enabled" }}{{ end }}
{{- $_ := set $ingresses "grpc" $grpc.ingress }}
{{- end }}
{{- range $port, $ingress := $ingresses }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}{{ eq $port "grpc" | ternary "-grpc" "" }}
  labels: {{- include "ortserve.labels" $ | nindent 4 }}
  {{- with $ingress.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $.Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - hosts: [{{ quote $ingress.host }}]
      secretName: {{ quote . }}
  {{- end }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ $name }}
                port: {name: {{ $port }}}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "ortserve.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "ortserve.serverLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* A rule with no peers would admit everyone. */}}
    {{- range $port, $peers := dict "http" .Values.networkPolicy.clients "metrics" .Values.networkPolicy.scrapers }}
    {{- if $peers }}
    - from: {{- toYaml $peers | nindent 8 }}
      ports:
        - port: {{ $port }}
        {{- if and $grpc.enabled (eq $port "http") }}
        - port: grpc
        {{- end }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
