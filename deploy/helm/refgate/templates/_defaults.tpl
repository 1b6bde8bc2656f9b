{{/*
helm upgrade --reuse-values puts the installed chart's defaults in the place of values.yaml, which a template cannot
read. This fills in what is then missing, from files/added-values.yaml. It changes .Values in place, and every template
begins with it, because Helm promises no order among them.
*/}}
{{- define "refgate.defaults" -}}
{{- include "refgate.fill" (list .Values (.Files.Get "files/added-values.yaml" | fromYaml)) -}}
{{- end }}

{{/* Takes values and their defaults. Helm's merge would not do, because it overwrites false, 0 and what is empty. */}}
{{- define "refgate.fill" -}}
{{- $values := first . -}}
{{- range $key, $default := last . -}}
{{- $given := index $values $key -}}
{{- if kindIs "invalid" $given -}}
{{- $_ := set $values $key $default -}}
{{- else if and (kindIs "map" $given) (kindIs "map" $default) -}}
{{- include "refgate.fill" (list $given $default) -}}
{{- end -}}
{{- end -}}
{{- end }}
