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

{{- if .Values.admissionPolicy.enabled }}
{{- $name := include "refgate.name" . }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "refgate.metadata" (dict "root" . "cluster" true) | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status], scope: "*"}
      - {apiGroups: [batch], apiVersions: [v1], operations: [UPDATE], resources: [jobs, jobs/status], scope: "*"}
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [secrets], scope: "*"}
      - {apiGroups: [admissionregistration.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [mutatingwebhookconfigurations], scope: "*"}
  matchConditions:
    - name: is-refgate
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}'
  variables:
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
    - {name: pod, expression: "request.resource.resource == 'pods'"}
    - {name: job, expression: "request.resource.resource == 'jobs'"}
    - {name: workload, expression: variables.pod || variables.job}
    - {name: status, expression: "request.?subResource.orValue('') == 'status'"}
    - {name: tolerated, expression: {{ printf "dyn(%s)" (toJson .Values.admissionPolicy.toleratedKeys) | quote }}}
    - name: held
      expression: >-
        'refgate.dev/held' in variables.old.metadata.?labels.orValue({})
        || 'refgate.dev/suspended' in variables.old.metadata.?annotations.orValue({})
        || variables.old.spec.?schedulingGates.orValue([]).exists(g, g.name == 'refgate.dev/references')
    # A Job that is left with no labels gets its template's.
    - name: defaultedLabels
      expression: >-
        variables.job && variables.old.metadata.?labels.orValue({}).all(k, k == 'refgate.dev/held')
        && variables.new.metadata.?labels == variables.new.spec.template.?metadata.?labels
  validations:
    - message: refgate may change only a Pod or Job that it holds
      expression: >-
        !variables.workload || variables.held || (variables.status
        && {{ include "refgate.unchanged" (dict "path" "metadata.?labels" "free" "k in variables.tolerated") }}
        && {{ include "refgate.unchanged" (dict "path" "metadata.?annotations" "free" "k in variables.tolerated") }})
    - message: >-
        refgate may change no metadata but its own label and annotations; if another webhook makes the change, list
        its key in the chart's admissionPolicy.toleratedKeys
      expression: >-
        !variables.workload || (
        {{ include "refgate.unchanged" (dict "path" "?metadata" "free" "k in ['labels', 'annotations', 'managedFields', 'generation']") }}
        && (variables.defaultedLabels || {{ include "refgate.unchanged" (dict "path" "metadata.?labels" "free" "k in variables.tolerated + ['refgate.dev/held']") }})
        && {{ include "refgate.unchanged" (dict "path" "metadata.?annotations" "free" "k in variables.tolerated + ['refgate.dev/confirmed', 'refgate.dev/suspended']") }})
    - message: refgate may change nothing in a Pod's spec but its own gate and the node affinity
      expression: >-
        !variables.pod || (
        {{ include "refgate.unchanged" (dict "path" "?spec" "free" "k in ['schedulingGates', 'affinity']") }}
        && variables.old.spec.?schedulingGates.orValue([]).all(g,
        g.name == 'refgate.dev/references' || g in variables.new.spec.?schedulingGates.orValue([])))
    - message: refgate may change nothing in a Job's spec but to resume it and pass on its own annotations
      expression: >-
        !variables.job || (
        {{ include "refgate.unchanged" (dict "path" "?spec" "free" "k in ['suspend', 'template']") }}
        && (variables.new.spec.suspend == variables.old.spec.suspend || !variables.new.spec.suspend)
        && variables.new.spec.template.spec == variables.old.spec.template.spec
        && {{ include "refgate.unchanged" (dict "path" "spec.template.?metadata.?labels" "free" "k == 'refgate.dev/skip'") }}
        && {{ include "refgate.unchanged" (dict "path" "spec.template.?metadata.?annotations" "free" "k.startsWith('refgate.dev/')") }})
    - message: refgate may change nothing in a status but its own condition
      expression: >-
        !variables.workload || (
        {{ include "refgate.unchanged" (dict "path" "?status" "free" "k == 'conditions'") }}
        && variables.new.?status.?conditions.orValue([]).filter(c, c.type != 'refgate.dev/ReferencesReady')
        == variables.old.?status.?conditions.orValue([]).filter(c, c.type != 'refgate.dev/ReferencesReady'))
    - message: refgate may write no Secret but its certificate
      expression: >-
        request.resource.resource != 'secrets'
        || (variables.new.metadata.name == '{{ $name }}-tls' && variables.new.type == 'kubernetes.io/tls')
    - message: refgate may change nothing in its webhook configuration but the caBundle
      expression: >-
        request.resource.resource != 'mutatingwebhookconfigurations' || (
        size(variables.new.?webhooks.orValue([])) == size(variables.old.?webhooks.orValue([]))
        && variables.new.?webhooks.orValue([]).all(new, variables.old.webhooks.exists(old,
        {{ include "refgate.sameExcept" (dict "new" "new" "old" "old" "free" "k == 'clientConfig'") }}
        && {{ include "refgate.sameExcept" (dict "new" "new.clientConfig" "old" "old.clientConfig" "free" "k == 'caBundle'") }})))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "refgate.metadata" (dict "root" . "cluster" true) | nindent 2 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
