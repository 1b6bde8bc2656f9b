{{- if .Values.fallbackPolicy.enabled }}
{{- $version := include "refgate.policyVersion" . }}
{{- if not $version }}
{{- fail (print
  "fallbackPolicy.enabled needs the MutatingAdmissionPolicy API, which this cluster does not serve. Kubernetes has it from 1.36. "
  "On 1.34 and 1.35, start the API servers with --feature-gates=MutatingAdmissionPolicy=true and "
  "--runtime-config=admissionregistration.k8s.io/v1beta1=true; on 1.32 and 1.33, the same with v1alpha1. "
  "With helm template, add --api-versions admissionregistration.k8s.io/v1/MutatingAdmissionPolicy, in the cluster's version.") }}
{{- end }}
{{- /*
The API server runs this before any webhook. If refgate's webhook answers, it takes the gate off a Pod that is ready.

The values of the patches are map literals, because a list of Object initializers crashes the request before 1.37.
*/}}
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  {{- include "refgate.metadata" (dict "root" . "cluster" true) | nindent 2 }}
spec:
  failurePolicy: Ignore
  # A second run would put back the gate that the webhook has removed.
  reinvocationPolicy: Never
  matchConstraints:
    matchPolicy: Equivalent
    objectSelector: {}
    {{- include "refgate.namespaceSelector" (dict "root" . "modes" (list "true") "namespaces" (include "refgate.listed" . | fromJsonArray)) | nindent 4 }}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
      - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE], resources: [jobs], scope: Namespaced}
  matchConditions:
    - name: has-something-to-wait-for
      expression: >-
        request.resource.resource == 'jobs'
        ? object.metadata.?labels[?'refgate.dev/skip'].orValue('') == 'true'
          || object.metadata.?annotations.orValue({}).exists(k, k.startsWith('refgate.dev/'))
        : object.spec.?nodeName.orValue('') == ''
          && object.metadata.?labels[?'refgate.dev/skip'].orValue('') != 'true'
          && !object.spec.?schedulingGates.orValue([]).exists(g, g.name == 'refgate.dev/references')
          && (object.spec.?volumes.orValue([]).exists(v, has(v.secret) || has(v.configMap) || has(v.azureFile)
              || v.?projected.?sources.orValue([]).exists(s, has(s.secret) || (has(s.configMap)
                && !(v.name.startsWith('kube-api-access-') && s.configMap.name in ['kube-root-ca.crt', 'openshift-service-ca.crt'])))
              || v.?csi.?nodePublishSecretRef.hasValue()
              {{- range list "cephfs" "cinder" "flexVolume" "iscsi" "rbd" "scaleIO" "storageos" }}
              || v.?{{ . }}.?secretRef.hasValue()
              {{- end }})
            || (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
              size(c.?envFrom.orValue([])) > 0
              || c.?env.orValue([]).exists(e, e.?valueFrom.?secretKeyRef.hasValue() || e.?valueFrom.?configMapKeyRef.hasValue()))
            || size(object.spec.?imagePullSecrets.orValue([])) > 0
            || object.metadata.?annotations[?'refgate.dev/wait-for'].orValue('') != '')
  variables:
    - {name: job, expression: "dyn(object.metadata.?annotations.orValue({}))"}
    - {name: template, expression: "dyn(object.spec.template.?metadata.?annotations.orValue({}))"}
    # Lists are joined, and otherwise the template's own value wins. The API refuses more than 256 KiB in all.
    - name: carried
      expression: >-
        ['refgate.dev/wait-for', 'refgate.dev/ignore', 'refgate.dev/timeout', 'refgate.dev/on-timeout'].filter(k,
          k in variables.job && (!(k in variables.template) || (k in ['refgate.dev/wait-for', 'refgate.dev/ignore']
          && !('\n' + string(variables.template[k])).endsWith('\n' + string(variables.job[k])))))
    - name: fits
      expression: >-
        ([0] + variables.carried.map(k, 32 + size(bytes(string(variables.job[k]))))
        + variables.template.map(k, size(string(k)) + size(bytes(string(variables.template[k]))))).sum() <= 262144
    - name: skips
      expression: >-
        object.metadata.?labels[?'refgate.dev/skip'].orValue('') == 'true'
        && !object.spec.template.?metadata.?labels[?'refgate.dev/skip'].hasValue()
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          request.resource.resource == 'pods'
          ? [has(object.spec.schedulingGates)
              ? JSONPatch{op: 'add', path: '/spec/schedulingGates/-', value: {'name': 'refgate.dev/references'}}
              : JSONPatch{op: 'add', path: '/spec/schedulingGates', value: [{'name': 'refgate.dev/references'}]},
            has(object.metadata.labels)
              ? JSONPatch{op: 'add', path: '/metadata/labels/refgate.dev~1held', value: 'true'}
              : JSONPatch{op: 'add', path: '/metadata/labels', value: {'refgate.dev/held': 'true'}}]
          : (has(object.spec.template.metadata) ? [] : [JSONPatch{op: 'add', path: '/spec/template/metadata', value: {}}])
            + (object.spec.template.?metadata.?labels.hasValue() ? []
              : [JSONPatch{op: 'add', path: '/spec/template/metadata/labels', value: {}}])
            + (object.spec.template.?metadata.?annotations.hasValue() ? []
              : [JSONPatch{op: 'add', path: '/spec/template/metadata/annotations', value: {}}])
            + (variables.skips ? [JSONPatch{op: 'add', path: '/spec/template/metadata/labels/refgate.dev~1skip', value: 'true'}] : [])
            + variables.carried.filter(k, variables.fits).map(k, JSONPatch{
              op: 'add', path: '/spec/template/metadata/annotations/' + jsonpatch.escapeKey(k),
              value: (k in variables.template && variables.template[k] != '' ? string(variables.template[k]) + '\n' : '') + string(variables.job[k])})
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  {{- include "refgate.metadata" (dict "root" . "cluster" true) | nindent 2 }}
spec:
  policyName: {{ include "refgate.name" . }}
{{- end }}
