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
  - name: pods.vgpu.io
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: vgpu-webhook, namespace: {{ .Release.Namespace }}, path: /pods}
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    sideEffects: None
    timeoutSeconds: 10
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
