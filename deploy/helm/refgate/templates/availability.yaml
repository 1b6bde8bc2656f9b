{{- if .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "refgate.metadata" (dict "root" .) | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "refgate.selector" . | nindent 6 }}
{{- end }}
{{- if not .Values.priorityClassName }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  {{- include "refgate.metadata" (dict "root" . "cluster" true) | nindent 2 }}
# The highest that is not reserved. The system's own classes need a ResourceQuota on GKE.
value: 1000000000
description: Held Pods wait for refgate, so it must not wait for them.
{{- end }}
