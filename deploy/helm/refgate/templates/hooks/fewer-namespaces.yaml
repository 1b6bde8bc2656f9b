{{- /* What is held in a namespace that leaves rbac.namespaces would stay held for good. */}}
{{- $listed := include "refgate.listed" . | fromJsonArray }}
{{- if and $listed .Values.hooks.uninstall }}
{{- $name := include "refgate.name" . }}
{{- /* A rollback to this revision starts from another one's access, which is still in place when this runs. */}}
{{ include "refgate.releaseJob" (dict "root" . "suffix" "-release" "event" "pre-rollback" "flags" (list (printf "--staying=%s" (join "," $listed)))) }}

{{- /* After an upgrade nothing new is held there, but the Roles have gone. So the Job brings its own. */}}
{{- $leaving := list }}
{{- if .Release.IsUpgrade }}
{{- $before := list }}
{{- $isKnown := false }}
{{- range (lookup "admissionregistration.k8s.io/v1" "MutatingWebhookConfiguration" "" $name).webhooks }}
{{- $isKnown = true }}
{{- range .namespaceSelector.matchExpressions }}
{{- if and (eq .key "kubernetes.io/metadata.name") (eq .operator "In") }}{{ $before = .values }}{{ end }}
{{- end }}
{{- end }}
{{- range (lookup "v1" "Namespace" "" "").items }}
{{- $namespace := .metadata.name }}
{{- if and $isKnown (not (has $namespace $listed)) (eq .status.phase "Active") }}
{{- $isLabelled := hasKey (.metadata.labels | default dict) "refgate.dev/enabled" }}
{{- $isLeaving := $before | empty | ternary $isLabelled (has $namespace $before) }}
{{- /* An upgrade that failed may have taken it off the list already, and never have got to its hook. */}}
{{- if and $isLabelled (not $isLeaving) }}
{{- range concat ((lookup "v1" "Pod" $namespace "").items | default list) ((lookup "batch/v1" "Job" $namespace "").items | default list) }}
{{- if hasKey (.metadata.labels | default dict) "refgate.dev/held" }}{{ $isLeaving = true }}{{ end }}
{{- end }}
{{- end }}
{{- if $isLeaving }}{{ $leaving = append $leaving $namespace }}{{ end }}
{{- end }}
{{- end }}
{{- end }}
{{- if $leaving }}
---
{{ include "refgate.releaseJob" (dict "root" . "suffix" "-release" "event" "post-upgrade" "flags" (list (printf "--leaving=%s" (join "," $leaving)))) }}
{{- range $leaving }}
{{- include "refgate.grant" (dict "root" $ "namespace" . "name" (print $name "-release") "rules" (include "refgate.releaseRules" $) "annotations" (include "refgate.hook" (list "post-upgrade" 0))) }}
{{- end }}
{{- end }}
{{- end }}
