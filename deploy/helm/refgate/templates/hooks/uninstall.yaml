{{- if .Values.hooks.uninstall }}
{{- $flags := list "--uninstall" }}
{{- with include "refgate.listed" . | fromJsonArray }}{{ $flags = append $flags (printf "--leaving=%s" (join "," .)) }}{{ end }}
{{ include "refgate.releaseJob" (dict "root" . "suffix" "-uninstall" "event" "pre-delete" "flags" $flags) }}
{{- end }}
