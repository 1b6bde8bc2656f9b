{{- include "refgate.defaults" . -}}
{{- /* What is held in a namespace that leaves rbac.namespaces would stay held for good. */}}
{{- $listed := include "refgate.listed" . | fromJsonArray }}
{{- if and $listed .Values.hooks.uninstall }}
{{- $name := include "refgate.name" . }}
{{- /* A rollback to this revision starts from another one's access, which is still in place when this runs. */}}
{{ include "refgate.releaseJob" (dict "root" . "suffix" "-release" "event" "pre-rollback" "what" (printf "--staying=%s" (join "," $listed))) }}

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
{{- $wasGated := $before | empty | ternary (hasKey (.metadata.labels | default dict) "refgate.dev/enabled") (has .metadata.name $before) }}
{{- if and $isKnown $wasGated (not (has .metadata.name $listed)) (eq .status.phase "Active") }}
{{- $leaving = append $leaving .metadata.name }}
{{- end }}
{{- end }}
{{- end }}
{{- if $leaving }}
---
{{ include "refgate.releaseJob" (dict "root" . "suffix" "-release" "event" "post-upgrade" "what" (printf "--leaving=%s" (join "," $leaving))) }}
{{- range $leaving }}
{{- include "refgate.grant" (dict "root" $ "namespace" . "name" (print $name "-release") "rules" (include "refgate.releaseRules" $) "annotations" (include "refgate.hook" (list "post-upgrade" 0))) }}
{{- end }}
{{- end }}
{{- end }}
