# For tenants, so it reads only what names no pod. A VGPUNode does name pods and containers.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vgpu-viewer
rules:
  - apiGroups: [vgpu.io]
    resources: [vgpuqueues, vgpureservations, vgpuactivities]
    verbs: [get, list, watch]
{{- with .Values.viewers }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vgpu-viewers
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: vgpu-viewer}
subjects: {{ toJson . }}
{{- end }}
