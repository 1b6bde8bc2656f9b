{{- /*
helm upgrade --reuse-values puts the installed chart's defaults in the place of values.yaml, so newer values are missing.
This names the value that was added last. Helm renders the deepest file first, so no other template fails before it.
*/ -}}
{{- if not (hasKey .Values.webhook "excludedNamespaces") -}}
{{- fail "this chart has values that the installed one lacks: upgrade with --reset-then-reuse-values in place of --reuse-values" -}}
{{- end -}}
