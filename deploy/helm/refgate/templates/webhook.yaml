{{- $pods := `{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}` }}
{{- $jobs := `{apiGroups: [batch], apiVersions: [v1], operations: [CREATE], resources: [jobs], scope: Namespaced}` }}
{{- $served := include "refgate.served" . | fromJsonArray }}
{{- /* refgate writes the path, with a password in it by which it knows an API server. */}}
{{- define "refgate.clientConfig" -}}
clientConfig:
  service:
    name: {{ include "refgate.name" .root }}
    namespace: {{ .root.Release.Namespace | quote }}
    port: 443
  {{- if and .root.Values.tls.caBundle (ne .root.Values.tls.source "refgate") }}
  caBundle: {{ b64enc .root.Values.tls.caBundle }}
  {{- end }}
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "refgate.metadata" (dict "root" . "cluster" true) | nindent 2 }}
  {{- with .Values.webhook.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
webhooks:
  {{- range $name, $rules := dict "pods" (list $pods) "jobs" (list $jobs) "audit" (list $pods $jobs) }}
  {{- $audit := eq $name "audit" }}
  - name: {{ $name }}.refgate.dev
    admissionReviewVersions: [v1]
    sideEffects: {{ $audit | ternary "NoneOnDryRun" "None" }}
    failurePolicy: {{ $audit | ternary "Ignore" $.Values.webhook.failurePolicy }}
    # Another webhook may add a reference after refgate's first look.
    reinvocationPolicy: IfNeeded
    timeoutSeconds: {{ $.Values.webhook.timeoutSeconds }}
    {{- include "refgate.clientConfig" (dict "root" $) | nindent 4 }}
    rules:
      {{- range $rules }}
      - {{ . }}
      {{- end }}
    {{- include "refgate.namespaceSelector" (dict "root" $ "modes" (list ($audit | ternary "audit" "true")) "namespaces" $served) | nindent 4 }}
    {{- /* A Job that opts out is still sent, so that the label can be copied to its Pods. */}}
    {{- if ne $name "jobs" }}
    objectSelector:
      matchExpressions:
        - {key: refgate.dev/skip, operator: NotIn, values: ["true"]}
    {{- end }}
  {{- end }}
  {{- if .Values.webhook.warnOnWorkloads }}
  # It only warns, so it never fails a request, and keeps none waiting for long.
  - name: workloads.refgate.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 1
    {{- include "refgate.clientConfig" (dict "root" .) | nindent 4 }}
    rules:
      - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [deployments, statefulsets, daemonsets], scope: Namespaced}
      - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [cronjobs], scope: Namespaced}
    {{- include "refgate.namespaceSelector" (dict "root" . "modes" (list "true" "audit") "namespaces" $served) | nindent 4 }}
    objectSelector:
      matchExpressions:
        - {key: refgate.dev/skip, operator: NotIn, values: ["true"]}
    matchConditions:
      - name: has-a-new-template
        expression: >-
          oldObject == null || object.spec.?template != oldObject.spec.?template
          || object.spec.?jobTemplate != oldObject.spec.?jobTemplate
  {{- end }}
