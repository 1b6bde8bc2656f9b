{{- include "refgate.defaults" . -}}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "refgate.metadata" (dict "root" . "suffix" "-uninstall") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  template:
    metadata:
      labels:
        {{- include "refgate.podLabels" (dict "root" . "component" "uninstall") | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "refgate.name" . }}
      restartPolicy: Never
      {{- include "refgate.podSpec" . | nindent 6 }}
      containers:
        - {{- include "refgate.container" . | nindent 10 }}
          args: [release, --all, "--stop-gating={{ include "refgate.name" . }}"]
