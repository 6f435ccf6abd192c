apiVersion: v1
kind: Service
metadata:
  name: vgpu-webhook
  namespace: {{ .Release.Namespace }}
  labels: {{- include "vgpu.labels" "operator" | nindent 4 }}
spec:
  selector: {{- include "vgpu.labels" "operator" | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
# The operator fills in caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: vgpu-webhook
webhooks:
  {{- if ne .Values.adopt "never" }}
  # Rewrites other projects' requests as ours. The next webhook then admits the pod.
  - name: adopt.vgpu.io
    {{- include "vgpu.webhookCall" . | nindent 4 }}
    clientConfig:
      service: {name: vgpu-webhook, namespace: {{ .Release.Namespace }}, path: /adopt}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    namespaceSelector:
      matchExpressions:
        {{- include "vgpu.adoptedNamespaces" . | trim | nindent 8 }}
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ .Release.Namespace }}]}
    objectSelector:
      matchExpressions:
        - {key: vgpu.io/adopt, operator: NotIn, values: ["false"]}
        # With this pod, the GPU Operator tries NVIDIA's plugin on a node that is still its own.
        - {key: app, operator: NotIn, values: [nvidia-device-plugin-validator]}
    matchConditions:
      - name: speaks-a-dialect
        expression: >-
          {{- include "vgpu.speaksADialect" . | nindent 10 }}
  {{- end }}
  - name: pods.vgpu.io
    {{- include "vgpu.webhookCall" . | nindent 4 }}
    clientConfig:
      service: {name: vgpu-webhook, namespace: {{ .Release.Namespace }}, path: /pods}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [pods/ephemeralcontainers]
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ .Release.Namespace }}]}
    # The API server checks this itself, so our outage never touches other pods.
    matchConditions:
      - name: uses-vgpu
        expression: >-
          {{- include "vgpu.asksForSlices" . | nindent 10 }}
          || ['vgpu.io/queue', 'vgpu.io/gang'].exists(key, key in object.metadata.?labels.orValue({}))
  # These hide the GPUs from a pod that asks for none, and let it in when we do not answer.
  # A selector has no "or", so there are two. No namespace matches both.
  - name: queued.no-gpu.vgpu.io
    {{- include "vgpu.noGpuCall" . | nindent 4 }}
    namespaceSelector:
      matchExpressions:
        - {key: vgpu.io/queue, operator: Exists}
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ .Release.Namespace }}]}
  {{- if ne .Values.adopt "never" }}
  - name: adopted.no-gpu.vgpu.io
    {{- include "vgpu.noGpuCall" . | nindent 4 }}
    namespaceSelector:
      matchExpressions:
        {{- include "vgpu.adoptedNamespaces" . | trim | nindent 8 }}
        - {key: vgpu.io/queue, operator: DoesNotExist}
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ .Release.Namespace }}]}
  {{- end }}
