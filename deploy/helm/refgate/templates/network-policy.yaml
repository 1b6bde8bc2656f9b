{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "refgate.metadata" (dict "root" .) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "refgate.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range $port := list "webhook" "metrics" }}
    - ports: [{port: {{ (get $.Values $port).port }}, protocol: TCP}]
      {{- with get $.Values.networkPolicy (printf "%sFrom" $port) }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
{{- end }}
