{{/* At most 50 characters, to leave room for suffixes. */}}
{{- define "refgate.name" -}}
{{- $derived := contains "refgate" .Release.Name | ternary .Release.Name (printf "%s-refgate" .Release.Name) -}}
{{- .Values.fullnameOverride | default $derived | replace "." "-" | trunc 50 | trimSuffix "-" -}}
{{- end }}

{{- define "refgate.selector" -}}
app.kubernetes.io/name: refgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: server
{{- end }}

{{- define "refgate.labels" -}}
{{- $own := dict "app.kubernetes.io/name" "refgate" "app.kubernetes.io/instance" .Release.Name "app.kubernetes.io/version" .Chart.AppVersion "app.kubernetes.io/managed-by" .Release.Service -}}
{{- merge $own .Values.commonLabels | toYaml -}}
{{- end }}

{{/* Takes the root context, and optionally a name suffix, more labels, and cluster for an object with no namespace. */}}
{{- define "refgate.metadata" -}}
name: {{ include "refgate.name" .root }}{{ .suffix }}
{{- if not .cluster }}
namespace: {{ .root.Release.Namespace | quote }}
{{- end }}
labels:
  {{- merge (include "refgate.labels" .root | fromYaml) (.labels | default dict) | toYaml | nindent 2 }}
{{- end }}

{{- define "refgate.tlsSecret" -}}
{{- if eq .Values.tls.source "secret" -}}
{{- required "tls.secretName is required when tls.source is secret" .Values.tls.secretName -}}
{{- else if eq .Values.tls.source "certManager" -}}
{{- include "refgate.name" . }}-cert-manager
{{- else -}}
{{- include "refgate.name" . }}-tls
{{- end -}}
{{- end }}

{{/* Takes the root context and a component. */}}
{{- define "refgate.podLabels" -}}
{{- merge (dict "app.kubernetes.io/component" .component) (include "refgate.labels" .root | fromYaml) .root.Values.podLabels | toYaml -}}
{{- end }}

{{/* Takes the root context and the SCC to pin. One that refgate may use for others' Pods must not go to its own. */}}
{{- define "refgate.podAnnotations" -}}
{{- $pin := .root.Values.openshift.useSCCs | empty | ternary dict (dict "openshift.io/required-scc" .scc) -}}
{{- with merge dict (.root.Values.podAnnotations | default dict) $pin -}}
annotations: {{ toJson . }}
{{- end -}}
{{- end }}

{{/* The part of a PodSpec that all of the chart's Pods share. */}}
{{- define "refgate.podSpec" -}}
priorityClassName: {{ .Values.priorityClassName | default (include "refgate.name" .) | quote }}
enableServiceLinks: false
securityContext: {{ toJson .Values.podSecurityContext }}
{{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" }}
{{- with get $.Values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* The part of a container that all of the chart's containers share. */}}
{{- define "refgate.container" -}}
{{- $image := .Values.image -}}
name: refgate
{{- if $image.digest }}
image: {{ printf "%s@%s" $image.repository $image.digest | quote }}
{{- else }}
{{- $tag := kindIs "float64" $image.tag | ternary (int64 $image.tag) $image.tag }}
image: {{ printf "%s:%v" $image.repository ($tag | default .Chart.AppVersion) | quote }}
{{- end }}
imagePullPolicy: {{ $image.pullPolicy }}
securityContext: {{ toJson .Values.securityContext }}
resources: {{ toJson .Values.resources }}
terminationMessagePolicy: FallbackToLogsOnError
env:
  - name: POD_NAME
    valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.name}}
  {{- range .Values.extraEnv }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "refgate.subject" -}}
{kind: ServiceAccount, name: {{ include "refgate.name" . }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
