{{- include "refgate.defaults" . -}}
# refgate keeps its evidence about stale nodes here. Helm leaves alone a field that the chart does not render, so this
# must have no data, not even an empty one.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "refgate.metadata" (dict "root" . "suffix" "-ledger") | nindent 2 }}
