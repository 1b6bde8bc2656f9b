{{- if eq .Values.tls.source "certManager" }}
{{- $name := include "refgate.name" . }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "refgate.metadata" (dict "root" .) | nindent 2 }}
spec:
  secretName: {{ include "refgate.tlsSecret" . }}
  commonName: refgate
  dnsNames: [{{ $name }}.{{ .Release.Namespace }}.svc]
  duration: {{ .Values.tls.lifetime }}
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef: {{ .Values.tls.issuerRef | default (dict "name" $name "kind" "Issuer") | toJson }}
{{- if not .Values.tls.issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "refgate.metadata" (dict "root" .) | nindent 2 }}
spec:
  selfSigned: {}
{{- end }}
{{- end }}
