{{/* CEL that is true where two maps differ only in the keys `k` for which `free` is true. */}}
{{- define "refgate.sameExcept" -}}
{{ .new }}.all(k, {{ .free }} || (k in {{ .old }} && {{ .new }}[k] == {{ .old }}[k])) && {{ .old }}.all(k, {{ .free }} || k in {{ .new }})
{{- end }}

{{/* The same, for a path that may be absent in the new object or the old. */}}
{{- define "refgate.unchanged" -}}
{{- $new := printf "dyn(variables.new.%s.orValue({}))" .path }}
{{- $old := printf "dyn(variables.old.%s.orValue({}))" .path }}
{{- include "refgate.sameExcept" (dict "new" $new "old" $old "free" .free) }}
{{- end }}

{{/* CEL that is true where the "old" or the "new" object has one of the marks of a hold. */}}
{{- define "refgate.isHeld" -}}
'refgate.dev/held' in variables.{{ . }}.metadata.?labels.orValue({})
{{- "" }} || 'refgate.dev/suspended' in variables.{{ . }}.metadata.?annotations.orValue({})
{{- "" }} || variables.{{ . }}.spec.?schedulingGates.orValue([]).exists(g, g.name == 'refgate.dev/references')
{{- end }}

{{/* The same, for a condition that says that it waits. */}}
{{- define "refgate.isWaiting" -}}
variables.{{ . }}.?status.?conditions.orValue([]).exists(c, c.type == 'refgate.dev/ReferencesReady' && c.status != 'True')
{{- end }}

{{/*
The two rules that apply to the release of a held Pod. Every Pod and Job has metadata and a spec, so they do without
refgate.unchanged, whose default the API server would evaluate again for each key.
*/}}
{{- define "refgate.metadataRule" -}}
{{ include "refgate.sameExcept" (dict "new" "variables.new.metadata" "old" "variables.old.metadata" "free" "k in ['labels', 'annotations', 'finalizers', 'managedFields', 'generation']") }}
{{- "" }} && variables.old.metadata.?finalizers.orValue([]).all(f, f in variables.new.metadata.?finalizers.orValue([]))
{{- end }}

{{- define "refgate.podSpecRule" -}}
{{ include "refgate.sameExcept" (dict "new" "variables.new.spec" "old" "variables.old.spec" "free" "k in ['schedulingGates', 'affinity', 'nodeSelector', 'tolerations', 'activeDeadlineSeconds']") }}
{{- "" }} && variables.old.spec.?schedulingGates.orValue([]).all(g,
{{- "" }} g.name == 'refgate.dev/references' || g in variables.new.spec.?schedulingGates.orValue([]))
{{- end }}

{{/*
CEL that is true for a write to a held Pod that every validation below would pass. A validation that is added for such
writes has to be added here too. A match condition cannot use the policy's variables.
*/}}
{{- define "refgate.isAllowedRelease" -}}
{{- $rules := printf "(%s) && %s && %s" (include "refgate.isHeld" "old") (include "refgate.metadataRule" .) (include "refgate.podSpecRule" .) -}}
request.resource.resource == 'pods' && request.?subResource.orValue('') == ''
{{- "" }} && {{ $rules | replace "variables.new" "object" | replace "variables.old" "oldObject" }}
{{- end }}

{{/* The namespaces in which refgate may write to Pods and Jobs. */}}
{{- define "refgate.wherePatched" -}}
{{- with include "refgate.served" . | fromJsonArray -}}
namespaceSelector:
  matchExpressions:
    - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
{{- else -}}
namespaceSelector: {}
{{- end }}
{{- end }}

{{- /*
The policy sees a write after other people's webhooks have changed it, and cannot tell their changes from refgate's.
So it forbids what a stolen token could do harm with, and not all that refgate has no need for. SECURITY.md has the
rules as a table.
*/}}
{{- if .Values.admissionPolicy.enabled }}
{{- $name := include "refgate.name" . }}
{{- $isRefgate := printf "request.userInfo.?username.orValue('') == 'system:serviceaccount:%s:%s'" .Release.Namespace $name }}
{{- /* OpenShift writes these two again at each update of a Pod. */}}
{{- $tolerated := concat (.Values.admissionPolicy.toleratedKeys | default list) (list "openshift.io/scc" "security.openshift.io/validated-scc-subject-type") }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "refgate.metadata" (dict "root" . "cluster" true) | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    {{- include "refgate.wherePatched" . | nindent 4 }}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status], scope: "*"}
      - {apiGroups: [batch], apiVersions: [v1], operations: [UPDATE], resources: [jobs, jobs/status], scope: "*"}
  matchConditions:
    # The API server converts the old and the new object three more times for a write that matches. So a release, which
    # a Pod is waiting for, matches only if it breaks a rule.
    - name: is-refgate
      expression: {{ printf "%s && !(%s)" $isRefgate (include "refgate.isAllowedRelease" .) | quote }}
  variables:
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
    - {name: pod, expression: "request.resource.resource == 'pods'"}
    - {name: job, expression: "request.resource.resource == 'jobs'"}
    - {name: status, expression: "request.?subResource.orValue('') == 'status'"}
    - {name: tolerated, expression: {{ printf "dyn(%s)" (toJson $tolerated) | quote }}}
    # The API server evaluates a variable only when it is used, so a write to what is held never looks at the conditions.
    - {name: held, expression: {{ include "refgate.isHeld" "old" | quote }}}
    # Until refgate has closed its condition, it has one more write to make.
    - {name: open, expression: {{ include "refgate.isWaiting" "old" | printf "variables.held || %s" | quote }}}
    # refgate may write its condition to what it released before it had time to say why it was held.
    - name: optedIn
      expression: >-
        'refgate.dev/confirmed' in variables.old.metadata.?annotations.orValue({})
        || 'refgate.dev/enabled' in dyn(namespaceObject).metadata.?labels.orValue({})
  validations:
    # Without this rule, the token could give itself the wider rights below on any Pod or Job.
    - message: refgate may not mark as held or waiting a Pod or Job that it does not hold
      expression: >-
        variables.held
        || (!({{ include "refgate.isHeld" "new" }})
        && (variables.open || !{{ include "refgate.isWaiting" "new" }}))
    - message: refgate may change no metadata but labels, annotations and finalizers, and may remove no finalizer
      expression: {{ include "refgate.metadataRule" . | quote }}
    - message: >-
        refgate may not make this change to the metadata of a Pod or Job that it does not hold; if another webhook
        makes it, list the label or annotation in the chart's admissionPolicy.toleratedKeys
      expression: >-
        variables.open || (variables.status && variables.optedIn
        ? variables.old.metadata.?labels.orValue({}).all(k,
        k in variables.tolerated || variables.new.metadata.?labels[?k] == variables.old.metadata.?labels[?k])
        && variables.old.metadata.?annotations.orValue({}).all(k,
        k in variables.tolerated || k in variables.new.metadata.?annotations.orValue({}))
        : variables.new.metadata.?finalizers == variables.old.metadata.?finalizers
        && {{ include "refgate.unchanged" (dict "path" "metadata.?labels" "free" "k in variables.tolerated") }}
        && {{ include "refgate.unchanged" (dict "path" "metadata.?annotations" "free" "k in variables.tolerated") }})
    # The API discards a change of the spec in a write to the status, and the reverse, so each write checks only one.
    - message: refgate may change the spec only of a Pod or Job that it holds
      expression: >-
        variables.status || variables.held || variables.new.spec == variables.old.spec
    # The API itself lets the placement of a Pod only be narrowed, and only while the Pod has a gate.
    - message: refgate may change nothing in a Pod's spec but its own gate, its placement and its deadline
      expression: {{ include "refgate.podSpecRule" . | printf "!variables.pod || variables.status || (%s)" | quote }}
    - message: refgate may change nothing in a Job's spec but to resume it, its placement and its deadlines
      expression: >-
        !variables.job || variables.status || (
        {{ include "refgate.unchanged" (dict "path" "?spec" "free" "k in ['suspend', 'template', 'activeDeadlineSeconds', 'ttlSecondsAfterFinished']") }}
        && (variables.new.spec.suspend == variables.old.spec.suspend || !variables.new.spec.suspend)
        && {{ include "refgate.unchanged" (dict "path" "spec.template.?spec" "free" "k in ['affinity', 'nodeSelector', 'tolerations']") }})
    # Unlike a held Pod's, a template's metadata is yet to be read by injectors, and can tell them what image to add.
    - message: >-
        refgate may change no labels or annotations in a Job's template but its own; if another webhook makes the
        change, list its key in the chart's admissionPolicy.toleratedKeys
      expression: >-
        !variables.job || variables.status || (
        {{ include "refgate.unchanged" (dict "path" "spec.template.?metadata" "free" "k in ['labels', 'annotations']") }}
        && {{ include "refgate.unchanged" (dict "path" "spec.template.?metadata.?labels" "free" "k == 'refgate.dev/skip' || k in variables.tolerated") }}
        && {{ include "refgate.unchanged" (dict "path" "spec.template.?metadata.?annotations" "free" "k.startsWith('refgate.dev/') || k in variables.tolerated") }})
    - message: refgate may change nothing in a status but its own condition
      expression: >-
        !variables.status || (
        {{ include "refgate.unchanged" (dict "path" "?status" "free" "k == 'conditions'") }}
        && variables.new.?status.?conditions.orValue([]).filter(c, c.type != 'refgate.dev/ReferencesReady')
        == variables.old.?status.?conditions.orValue([]).filter(c, c.type != 'refgate.dev/ReferencesReady'))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "refgate.metadata" (dict "root" . "suffix" "-deletion" "cluster" true) | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    {{- include "refgate.wherePatched" . | nindent 4 }}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods], scope: "*"}
  matchConditions:
    - {name: is-refgate, expression: {{ quote $isRefgate }}}
  variables:
    - {name: old, expression: dyn(oldObject)}
  validations:
    - message: refgate may delete no Pod that has been given a node
      expression: variables.old.spec.?nodeName.orValue('') == ''
    - message: refgate may delete no Pod that has no controller to replace it
      expression: variables.old.metadata.?ownerReferences.orValue([]).exists(o, o.?controller.orValue(false))
    # The token can write a record on any Pod of an opted-in namespace, but can add no affinity without a gate.
    - message: refgate may delete no Pod but one that it holds, or one that it has steered and that is unschedulable
      expression: >-
        variables.old.spec.?schedulingGates.orValue([]).exists(g, g.name == 'refgate.dev/references') || (
        variables.old.metadata.?annotations[?'refgate.dev/confirmed'].orValue('').contains('"staleOn"')
        && variables.old.spec.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.hasValue()
        && variables.old.?status.?conditions.orValue([]).exists(c,
        c.type == 'PodScheduled' && c.?reason.orValue('') == 'Unschedulable'))
---
{{- /*
Many API servers fail a request that a policy matches if they have not heard of its namespace yet. A selector keeps
this policy away from the Secrets of every new namespace, such as the record of helm install --create-namespace.
*/}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "refgate.metadata" (dict "root" . "suffix" "-certificate" "cluster" true) | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [secrets], scope: "*"}
      - {apiGroups: [admissionregistration.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [mutatingwebhookconfigurations], scope: "*"}
  matchConditions:
    - {name: is-refgate, expression: {{ quote $isRefgate }}}
  variables:
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
  validations:
    - message: refgate may write no Secret but its certificate
      expression: >-
        request.resource.resource != 'secrets'
        || (variables.new.metadata.name == '{{ $name }}-tls' && variables.new.type == 'kubernetes.io/tls')
    - message: refgate may change nothing in its webhook configuration but the caBundle and the password in the path
      expression: >-
        request.resource.resource != 'mutatingwebhookconfigurations' || (
        size(variables.new.?webhooks.orValue([])) == size(variables.old.?webhooks.orValue([]))
        && variables.new.?webhooks.orValue([]).all(new, variables.old.webhooks.exists(old,
        {{ include "refgate.sameExcept" (dict "new" "new" "old" "old" "free" "k == 'clientConfig'") }}
        && {{ include "refgate.sameExcept" (dict "new" "new.clientConfig" "old" "old.clientConfig" "free" "k in ['caBundle', 'service']") }}
        && {{ include "refgate.sameExcept" (dict "new" "new.clientConfig.service" "old" "old.clientConfig.service" "free" "k == 'path'") }}
        && new.clientConfig.service.?path.orValue('').matches(
        '^/' + {'audit.refgate.dev': 'audit', 'workloads.refgate.dev': 'warn'}[?new.name].orValue('mutate') + '/[0-9a-f]{32}$'))))
{{- range $suffix := list "" "-deletion" "-certificate" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "refgate.metadata" (dict "root" $ "suffix" $suffix "cluster" true) | nindent 2 }}
spec:
  policyName: {{ $name }}{{ $suffix }}
  validationActions: [Deny]
{{- end }}
{{- end }}
