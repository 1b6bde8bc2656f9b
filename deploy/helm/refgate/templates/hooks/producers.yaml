{{- if .Values.producers }}
{{- /* It runs before anything is changed, so the running replicas go on if it fails. Helm prints its log. */}}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "refgate.metadata" (dict "root" . "suffix" "-producers") | nindent 2 }}
  {{- include "refgate.hook" (list "pre-install,pre-upgrade" 0) | nindent 2 }}
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 280
  template:
    metadata:
      labels:
        {{- include "refgate.podLabels" (dict "root" . "component" "producers") | nindent 8 }}
      {{- include "refgate.podAnnotations" (dict "root" . "scc" "restricted-v2") | nindent 6 }}
    spec:
      automountServiceAccountToken: false
      restartPolicy: Never
      {{- /* The chart's PriorityClass does not exist yet. */}}
      {{- omit (include "refgate.podSpec" . | fromYaml) "priorityClassName" | toYaml | nindent 6 }}
      containers:
        - {{- include "refgate.container" . | nindent 10 }}
          args: [check-producers, {{ include "refgate.declarations" . | quote }}]
{{- end }}
