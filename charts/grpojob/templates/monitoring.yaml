{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.podMonitor }}
{{- $targets := dict "jobs" (dict "grpojob.dev/role" "head") "operator" (dict "app.kubernetes.io/name" "grpojob-operator") }}
{{- range $name, $labels := $targets }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels: {{ toJson $monitoring.labels }}
spec:
  selector:
    matchLabels: {{ toJson $labels }}
  namespaceSelector:
    any: {{ and (eq $name "jobs") (not $.Values.singleNamespace) }}
  podMetricsEndpoints:
    - port: metrics
      # The operator's series carry each job's namespace label. A job's own series must not override that label.
      honorLabels: {{ eq $name "operator" }}
{{- end }}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $monitoring.labels }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "docs/runbook.md" $monitoring.runbookUrl | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboards }}
{{- range $path, $_ := .Files.Glob "files/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-dashboard-{{ base $path | trimSuffix ".json" }}
  namespace: {{ $.Release.Namespace }}
  labels: {{ merge (dict "grafana_dashboard" "1") $monitoring.labels | toJson }}
data:
  grpojob-{{ base $path }}: {{ $.Files.Get $path | quote }}
{{- end }}
{{- end }}
