{{- $name := include "refgate.name" . }}
{{- $listed := include "refgate.listed" . | fromJsonArray }}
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
  {{- if $listed }}
  # To find out whether its Role is there, and to say so in a namespace where it is not.
  - {apiGroups: [authorization.k8s.io], resources: [selfsubjectrulesreviews], verbs: [create]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- else }}
  {{- include "refgate.namespaceRules" . | nindent 2 }}
  {{- end }}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  # The producers that have no namespace, and those entries of waitFor.resources.
  {{- range include "refgate.readResources" . | fromJsonArray }}
  {{- if hasPrefix "cluster:" . }}{{ include "refgate.waitForRules" (list .) | trim | nindent 2 }}{{ end }}
  {{- end }}
  # To find the API servers, to count them and to tell them apart. Roles would have to go into default and kube-system.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
  - {nonResourceURLs: [/metrics/slis, /livez, /readyz], verbs: [get]}
  {{- if has (toString .Values.gate.staleNodes) (list "avoid" "steer") }}
  # To tell whether any other node fits.
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get]}
  {{- end }}
  # patch fills in the caBundle, and delete is the first step of an uninstall.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [{{ $name }}]
    verbs: [get, list, watch, patch, delete]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingadmissionpolicies, mutatingadmissionpolicybindings]
    resourceNames: [{{ $name }}]
    verbs: [delete]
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
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $name }}-ledger, {{ $name }}-audit], verbs: [get, list, watch, patch]}
  {{- if $listed }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ include "refgate.tlsSecret" . | quote }}], verbs: [get, list, watch]}
  # The hooks look at these before they act.
  - {apiGroups: [apps], resources: [deployments], resourceNames: [{{ $name }}], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], resourceNames: [{{ $name }}-uninstall, {{ $name }}-release], verbs: [get]}
  {{- end }}
  {{- if and .Values.hostNetwork (or .Values.openshift.useSCCs (.Capabilities.APIVersions.Has "security.openshift.io/v1")) }}
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [hostnetwork-v2], verbs: [use]}
  {{- end }}
  {{- if eq .Values.tls.source "refgate" }}
  # RBAC cannot limit create to a name. The admission policy does.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  # OpenShift wants delete from whoever changes an object's owner, as a renewal does after a restore.
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ include "refgate.tlsSecret" . }}], verbs: [update, delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "refgate.metadata" (dict "root" .) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {{ include "refgate.subject" . }}
{{- range $listed }}
{{- include "refgate.grant" (dict "root" $ "namespace" . "name" $name "rules" (include "refgate.namespaceRules" $)) }}
{{- end }}
