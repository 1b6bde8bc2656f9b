{{- include "refgate.defaults" . -}}
{{- $name := include "refgate.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "refgate.metadata" (dict "root" .) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "refgate.metadata" (dict "root" . "cluster" true) | nindent 2 }}
rules:
  # get pins, list probes a cache, watch wakes. RBAC cannot grant these for metadata alone, or by a namespace's label.
  - {apiGroups: [""], resources: [secrets, configmaps], verbs: [get, list, watch]}
  # The admission policy narrows what these patches may change.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, patch]}
  - {apiGroups: [batch], resources: [jobs/status], verbs: [patch]}
  # get and patch count a repeated Event on the first one.
  - {apiGroups: [""], resources: [events], verbs: [create, get, patch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  # To tell which rollout a Pod belongs to.
  - {apiGroups: [apps], resources: [deployments], verbs: [get, list, watch]}
  - {apiGroups: [apps], resources: [replicasets, statefulsets, daemonsets, controllerrevisions], verbs: [get]}
  {{- if .Values.rollouts.waitForProducers }}
  # The producers. A rule for a kind that is not installed does nothing.
  - {apiGroups: [external-secrets.io], resources: [externalsecrets], verbs: [get, list, watch]}
  - {apiGroups: [bitnami.com], resources: [sealedsecrets], verbs: [get, list, watch]}
  - apiGroups: [secrets.hashicorp.com]
    resources: [vaultstaticsecrets, vaultdynamicsecrets, vaultpkisecrets]
    verbs: [get, list, watch]
  - {apiGroups: [cert-manager.io], resources: [certificates], verbs: [get, list, watch]}
  - {apiGroups: [trust.cert-manager.io], resources: [bundles], verbs: [get, list, watch]}
  {{- end }}
  # What refgate.dev/wait-for may name.
  {{- range .Values.waitFor.resources }}
  {{- $parts := splitn "." 2 (trimPrefix "cluster:" .) }}
  - {apiGroups: [{{ $parts._1 | default "" | quote }}], resources: [{{ quote $parts._0 }}], verbs: [get, list, watch]}
  {{- end }}
  # For the API servers' addresses, and the other replicas. Roles would need one in the default namespace.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  {{- if eq (toString .Values.gate.staleNodes) "avoid" }}
  # To tell whether any other node fits.
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [get]}
  {{- end }}
  # patch fills in the caBundle, and delete is the first step of an uninstall.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [{{ $name }}]
    verbs: [get, list, watch, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "refgate.metadata" (dict "root" . "cluster" true) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {{ include "refgate.subject" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "refgate.metadata" (dict "root" .) | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $name }}-ledger], verbs: [patch]}
  {{- if eq .Values.tls.source "refgate" }}
  # RBAC cannot limit create to a name. The admission policy does.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ include "refgate.tlsSecret" . }}], verbs: [update]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "refgate.metadata" (dict "root" .) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {{ include "refgate.subject" . }}
