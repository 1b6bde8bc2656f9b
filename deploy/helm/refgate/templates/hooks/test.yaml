{{- define "refgate.testHook" -}}
annotations:
  helm.sh/hook: test
  helm.sh/hook-weight: {{ quote . }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- if .Values.hooks.test }}
{{- $name := printf "%s-self-test" (include "refgate.name" .) }}
{{- /* refgate never gates its own namespace, so the test needs another. */}}
apiVersion: v1
kind: Namespace
metadata:
  {{- include "refgate.metadata" (dict "root" . "suffix" "-self-test" "cluster" true "labels" (dict "refgate.dev/enabled" "true")) | nindent 2 }}
  {{- include "refgate.testHook" 0 | nindent 2 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "refgate.metadata" (dict "root" . "suffix" "-self-test") | nindent 2 }}
  {{- include "refgate.testHook" 1 | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ $name }}
  {{- include "refgate.testHook" 1 | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods, configmaps], verbs: [create, get, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ $name }}
  {{- include "refgate.testHook" 2 | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "refgate.metadata" (dict "root" . "suffix" "-self-test" "labels" .Values.podLabels) | nindent 2 }}
  {{- include "refgate.testHook" 3 | nindent 2 }}
spec:
  serviceAccountName: {{ $name }}
  restartPolicy: Never
  {{- include "refgate.podSpec" . | nindent 2 }}
  containers:
    - {{- include "refgate.container" . | nindent 6 }}
      args: [self-test, --namespace={{ $name }}]
{{- if .Values.rbac.namespaces }}
{{- include "refgate.grant" (dict "root" . "namespace" $name "name" (include "refgate.name" .) "rules" (include "refgate.namespaceRules" .) "annotations" (include "refgate.testHook" 1)) }}
{{- end }}
{{- end }}
