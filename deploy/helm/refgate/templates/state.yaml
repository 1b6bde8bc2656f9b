# refgate keeps its evidence about stale nodes in the first, and the report of audit mode in the second. Helm leaves
# alone a field that the chart does not render, so these must have no data, not even an empty one.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "refgate.metadata" (dict "root" . "suffix" "-ledger") | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "refgate.metadata" (dict "root" . "suffix" "-audit") | nindent 2 }}
