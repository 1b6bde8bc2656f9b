{{- /*
helm upgrade --reuse-values puts the installed chart's defaults in the place of values.yaml, so newer values are missing.
This looks for the top-level value that was added last. Helm renders the deepest file first, so nothing fails before it.
*/ -}}
{{- if and .Release.IsUpgrade (not (hasKey .Values "producers")) -}}
{{- fail "the value producers is missing. Unless you have set it to null, upgrade with --reset-then-reuse-values in place of --reuse-values" -}}
{{- end -}}
