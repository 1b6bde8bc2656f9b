{{- include "refgate.defaults" . -}}
{{- $pods := `{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}` }}
{{- $jobs := `{apiGroups: [batch], apiVersions: [v1], operations: [CREATE], resources: [jobs], scope: Namespaced}` }}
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
    sideEffects: None
    failurePolicy: {{ $audit | ternary "Ignore" $.Values.webhook.failurePolicy }}
    # Another webhook may add a reference after refgate's first look.
    reinvocationPolicy: IfNeeded
    timeoutSeconds: {{ $.Values.webhook.timeoutSeconds }}
    clientConfig:
      service:
        name: {{ include "refgate.name" $ }}
        namespace: {{ $.Release.Namespace | quote }}
        path: {{ $audit | ternary "/audit" "/mutate" }}
        port: 443
      {{- if and $.Values.tls.caBundle (ne $.Values.tls.source "refgate") }}
      caBundle: {{ b64enc $.Values.tls.caBundle }}
      {{- end }}
    rules:
      {{- range $rules }}
      - {{ . }}
      {{- end }}
    namespaceSelector:
      matchLabels: {refgate.dev/enabled: {{ $audit | ternary "audit" "true" | quote }}}
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ list "kube-system" $.Release.Namespace | uniq | toJson }}}
    {{- /* A Job that opts out is still sent, so that the label can be copied to its Pods. */}}
    {{- if ne $name "jobs" }}
    objectSelector:
      matchExpressions:
        - {key: refgate.dev/skip, operator: NotIn, values: ["true"]}
    {{- end }}
  {{- end }}
