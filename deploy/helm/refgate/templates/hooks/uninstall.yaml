{{- include "refgate.defaults" . -}}
{{- if .Values.hooks.uninstall }}
{{ include "refgate.releaseJob" (dict "root" . "suffix" "-uninstall" "event" "pre-delete" "what" "--uninstall") }}
{{- end }}
