{{- with .Values.metrics }}
{{- if .serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "refgate.metadata" (dict "root" $ "labels" .serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "refgate.selector" $ | nindent 6 }}
  endpoints:
    - {port: metrics, interval: {{ .serviceMonitor.interval | quote }}}
{{- end }}
{{- if .prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "refgate.metadata" (dict "root" $ "labels" .prometheusRule.labels) | nindent 2 }}
spec:
  {{- $.Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "refgate.metadata" (dict "root" $ "suffix" "-dashboard" "labels" .dashboard.labels) | nindent 2 }}
data:
  refgate.json: {{ $.Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- end }}
