{{- if .Values.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ .Release.Namespace }}
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
{{- end }}
# GKE admits pods of these priority classes only where a quota names them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: vgpu-critical-pods
  namespace: {{ .Release.Namespace }}
spec:
  hard: {pods: "100k"}
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [system-cluster-critical, system-node-critical]
