{{- if .Values.flowSchema.enabled }}
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata:
  {{- include "refgate.metadata" (dict "root" . "cluster" true) | nindent 2 }}
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: {{ .Values.flowSchema.shares }}
    lendablePercent: {{ .Values.flowSchema.lendablePercent }}
    limitResponse:
      type: Queue
      queuing: {queues: 16, handSize: 4, queueLengthLimit: 100}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  {{- include "refgate.metadata" (dict "root" . "cluster" true) | nindent 2 }}
spec:
  # Ahead of the schemas for service accounts, at 900 and 9000.
  matchingPrecedence: 700
  priorityLevelConfiguration: {name: {{ include "refgate.name" . }}}
  distinguisherMethod: {type: ByNamespace}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: {{ include "refgate.name" . }}, namespace: {{ .Release.Namespace | quote }}}
      resourceRules:
        - {verbs: ["*"], apiGroups: ["*"], resources: ["*"], namespaces: ["*"], clusterScope: true}
      nonResourceRules:
        - {verbs: ["*"], nonResourceURLs: ["*"]}
{{- end }}
