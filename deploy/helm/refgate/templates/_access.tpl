{{/* rbac.namespaces as JSON, without those that are never gated. */}}
{{- define "refgate.listed" -}}
{{- $listed := without (uniq (.Values.rbac.namespaces | default list)) "kube-system" .Release.Namespace | sortAlpha -}}
{{- if and .Values.rbac.namespaces (not $listed) -}}
{{- fail "rbac.namespaces names only kube-system or refgate's own namespace, and those are never gated" -}}
{{- end -}}
{{- toJson $listed -}}
{{- end }}

{{/* The same, with the namespace that helm test makes. refgate has access to that only while the test runs. */}}
{{- define "refgate.served" -}}
{{- $listed := include "refgate.listed" . | fromJsonArray -}}
{{- $test := printf "%s-self-test" (include "refgate.name" .) -}}
{{- and $listed .Values.hooks.test | empty | ternary $listed (append $listed $test) | toJson -}}
{{- end }}

{{/* Takes the root context, the values of the label, and the list of namespaces, which is empty for all. */}}
{{- define "refgate.namespaceSelector" -}}
namespaceSelector:
  {{- if eq (len .modes) 1 }}
  matchLabels: {refgate.dev/enabled: {{ first .modes | quote }}}
  {{- end }}
  matchExpressions:
    {{- if gt (len .modes) 1 }}
    - {key: refgate.dev/enabled, operator: In, values: {{ toJson .modes }}}
    {{- end }}
    - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ concat (list "kube-system" .root.Release.Namespace) (.root.Values.webhook.excludedNamespaces | default list) | uniq | toJson }}}
    {{- with .namespaces }}
    - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
    {{- end }}
{{- end }}

{{/* What it takes to let go of what is held. The admission policy narrows what these patches may change. */}}
{{- define "refgate.releaseRules" -}}
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [pods/status], verbs: [patch]}
- {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, patch]}
- {apiGroups: [batch], resources: [jobs/status], verbs: [patch]}
# get and patch count a repeated Event on the first one.
- {apiGroups: [""], resources: [events], verbs: [create, get, patch]}
{{- with .Values.openshift.useSCCs }}
- {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: {{ toJson . }}, verbs: [use]}
{{- end }}
{{- end }}

{{/* The producers and the entries of waitFor.resources, as JSON. */}}
{{- define "refgate.readResources" -}}
{{- $own := .Values.producers | default dict -}}
{{- $names := keys $own -}}
{{- if .Values.rollouts.waitForProducers }}{{ $names = concat $names (.Files.Get "files/producers.yaml" | fromYaml | keys) }}{{ end -}}
{{- range $name, $declaration := $own }}{{ if eq (toJson $declaration) "false" }}{{ $names = without $names $name }}{{ end }}{{ end -}}
{{- concat $names (.Values.waitFor.resources | default list) | uniq | sortAlpha | toJson -}}
{{- end }}

{{/* The value producers as an argument. The kubelet would expand $(NAME) in it. */}}
{{- define "refgate.declarations" -}}
{{- toJson .Values.producers | replace "$" "\\u0024" -}}
{{- end }}

{{/* Takes some of those resources. */}}
{{- define "refgate.waitForRules" -}}
{{- range . }}
{{- $parts := splitn "." 2 (trimPrefix "cluster:" .) }}
- {apiGroups: [{{ $parts._1 | default "" | quote }}], resources: [{{ quote $parts._0 }}], verbs: [get, list, watch]}
{{- end }}
{{- end }}

{{/* What refgate needs in each namespace that it gates. */}}
{{- define "refgate.namespaceRules" -}}
# get pins, list probes a cache, watch wakes. RBAC cannot grant these for metadata alone, or by a namespace's label.
- {apiGroups: [""], resources: [secrets, configmaps], verbs: [get, list, watch]}
{{ include "refgate.releaseRules" . }}
# To replace a Pod that refgate has made unable to start. The admission policy confines it to those.
- {apiGroups: [""], resources: [pods], verbs: [delete]}
# To tell which rollout a Pod belongs to, and which revision serves meanwhile.
- {apiGroups: [apps], resources: [deployments, replicasets, statefulsets, daemonsets], verbs: [get, list, watch]}
- {apiGroups: [apps], resources: [controllerrevisions], verbs: [get, list]}
- {apiGroups: [batch], resources: [cronjobs], verbs: [get]}
{{- if has (toString .Values.gate.staleNodes) (list "avoid" "steer") }}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
{{- end }}
# The producers, and what refgate.dev/wait-for may name. A rule for a kind that is not installed does nothing.
{{- range include "refgate.readResources" . | fromJsonArray }}
{{- if not (hasPrefix "cluster:" .) }}{{ include "refgate.waitForRules" (list .) }}{{ end }}
{{- end }}
{{- end }}

{{/* A Role for refgate and its binding. Takes the root context, a namespace, a name, the rules and any annotations. */}}
{{- define "refgate.grant" -}}
{{- range $kind := list "Role" "RoleBinding" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $.name }}
  namespace: {{ quote $.namespace }}
  labels:
    {{- include "refgate.labels" $.root | nindent 4 }}
  {{- with $.annotations }}
  {{- . | nindent 2 }}
  {{- end }}
{{- if eq $kind "Role" }}
rules:
  {{- $.rules | nindent 2 }}
{{- else }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $.name }}}
subjects:
  - {{ include "refgate.subject" $.root }}
{{- end }}
{{- end }}
{{- end }}

{{/* The newest version of MutatingAdmissionPolicy that the cluster serves, or nothing. */}}
{{- define "refgate.policyVersion" -}}
{{- $found := "" -}}
{{- range list "v1alpha1" "v1beta1" "v1" -}}
{{- if $.Capabilities.APIVersions.Has (printf "admissionregistration.k8s.io/%s/MutatingAdmissionPolicy" .) }}{{ $found = . }}{{ end -}}
{{- end -}}
{{- $found -}}
{{- end }}
