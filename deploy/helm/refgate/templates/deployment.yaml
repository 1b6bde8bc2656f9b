apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "refgate.metadata" (dict "root" .) | nindent 2 }}
spec:
  replicas: {{ .Values.replicaCount }}
  # Time for the API servers to learn of a new replica, before an old one goes or Helm returns.
  minReadySeconds: 2
  {{- $surge := .Values.hostNetwork | ternary 0 1 }}
  {{- $rolling := dict "type" "RollingUpdate" "rollingUpdate" (dict "maxSurge" $surge "maxUnavailable" (sub 1 $surge)) }}
  strategy: {{ .Values.strategy | default $rolling | toJson }}
  selector:
    matchLabels:
      {{- include "refgate.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "refgate.podLabels" (dict "root" . "component" "server") | nindent 8 }}
      {{- include "refgate.podAnnotations" (dict "root" . "scc" (.Values.hostNetwork | ternary "hostnetwork-v2" "restricted-v2")) | nindent 6 }}
    spec:
      serviceAccountName: {{ include "refgate.name" . }}
      {{- include "refgate.podSpec" . | nindent 6 }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- with .Values.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      topologySpreadConstraints:
        {{- range .Values.topologySpreadConstraints }}
        - {{ toJson . }}
        {{- else }}
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "refgate.selector" $ | nindent 14 }}
        {{- end }}
        {{- end }}
      containers:
        - {{- include "refgate.container" . | nindent 10 }}
          args:
            - serve
            - --name={{ include "refgate.name" . }}
            - --port={{ .Values.webhook.port }}
            - --metrics-port={{ .Values.metrics.port }}
            - --budget={{ .Values.webhook.budget }}
            - --timeout={{ .Values.gate.timeout }}
            - --on-timeout={{ .Values.gate.onTimeout }}
            - --grace-period={{ .Values.gate.gracePeriod }}
            - --job-hold={{ .Values.gate.jobHold }}
            {{- /* YAML reads a bare off as false. */}}
            - --stale-nodes={{ .Values.gate.staleNodes | default "off" }}
            {{- with .Values.gate.nodeLabel }}
            - --node-label={{ . }}
            {{- end }}
            {{- with include "refgate.served" . | fromJsonArray }}
            - --namespaces={{ join "," . }}
            {{- end }}
            - --wait-for-producers={{ .Values.rollouts.waitForProducers }}
            {{- if .Values.producers }}
            - {{ printf "--producers=%s" (include "refgate.declarations" .) | quote }}
            {{- end }}
            - --settle={{ .Values.rollouts.settle }}
            - --helm-look-ahead={{ .Values.rollouts.helmLookAhead }}
            {{- range .Values.rollouts.installers }}
            - {{ printf "--installer=%s" . | quote }}
            {{- end }}
            - --wait-for-resources{{ with .Values.waitFor.resources }}={{ join "," . }}{{ end }}
            {{- if eq .Values.tls.source "refgate" }}
            - --tls-lifetime={{ .Values.tls.lifetime }}
            {{- else }}
            - {{ printf "--tls-secret=%s" (include "refgate.tlsSecret" .) | quote }}
            {{- $injectors := pick (.Values.webhook.annotations | default dict) "cert-manager.io/inject-ca-from" "cert-manager.io/inject-ca-from-secret" "cert-manager.io/inject-apiserver-ca" "service.beta.openshift.io/inject-cabundle" }}
            {{- if or .Values.tls.caBundle $injectors }}
            - --keep-ca-bundle
            {{- end }}
            {{- end }}
            - --log-level={{ .Values.log.level }}
            - --log-format={{ .Values.log.format }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: webhook, containerPort: {{ .Values.webhook.port }}, protocol: TCP}
            - {name: metrics, containerPort: {{ .Values.metrics.port }}, protocol: TCP}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
