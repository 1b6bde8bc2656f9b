apiVersion: v1
kind: Service
metadata:
  {{- include "refgate.metadata" (dict "root" . "labels" (dict "app.kubernetes.io/component" "server")) | nindent 2 }}
spec:
  selector:
    {{- include "refgate.selector" . | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook, protocol: TCP}
    - {name: metrics, port: 8080, targetPort: metrics, protocol: TCP}
