{{/* Takes the event and a weight. */}}
{{- define "refgate.hook" -}}
annotations:
  helm.sh/hook: {{ first . }}
  helm.sh/hook-weight: {{ last . | quote }}
  # One that was left behind could run when refgate is installed again.
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
  helm.sh/hook-output-log-policy: hook-failed
{{- end }}

{{/* A Job that releases what is held. Takes the root context, a name suffix, the event and more flags. */}}
{{- define "refgate.releaseJob" -}}
{{- $name := include "refgate.name" .root -}}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "refgate.metadata" (dict "root" .root "suffix" .suffix) | nindent 2 }}
  {{- include "refgate.hook" (list .event 1) | nindent 2 }}
spec:
  backoffLimit: 3
  # Under the 5 minutes that Helm waits, so that it ends even if Helm was interrupted.
  activeDeadlineSeconds: 280
  template:
    metadata:
      labels:
        {{- include "refgate.podLabels" (dict "root" .root "component" "uninstall") | nindent 8 }}
      {{- include "refgate.podAnnotations" (dict "root" .root "scc" "restricted-v2") | nindent 6 }}
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      {{- include "refgate.podSpec" .root | nindent 6 }}
      containers:
        - {{- include "refgate.container" .root | nindent 10 }}
          args: [hook, --name={{ $name }}, --job={{ $name }}{{ .suffix }}, {{ toJson .flags | trimAll "[]" }}]
{{- end }}
