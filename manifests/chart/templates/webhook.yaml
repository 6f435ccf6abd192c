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
  # Adds our words to other projects' requests. The next webhook then admits the pod.
  - name: adopt.vgpu.io
    {{- include "vgpu.webhookCall" . | nindent 4 }}
    clientConfig:
      service: {name: vgpu-webhook, namespace: {{ .Release.Namespace }}, path: /adopt}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    namespaceSelector:
      matchExpressions:
        {{- include "vgpu.adoptedNamespaces" . | trim | nindent 8 }}
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ include "vgpu.ownNamespaces" . }}]}
    objectSelector:
      matchExpressions:
        - {key: vgpu.io/adopt, operator: NotIn, values: ["false"]}
        # With this pod, the GPU Operator tries NVIDIA's plugin on a node that is still its own.
        - {key: app, operator: NotIn, values: [nvidia-device-plugin-validator]}
    matchConditions:
      # A later webhook can add a container in a dialect to a pod in our words.
      - name: speaks-a-dialect-or-ours
        expression: >-
          {{- include "vgpu.speaksADialect" . | nindent 10 }}
          || {{ include "vgpu.needsSlices" . | indent 10 | trim }}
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
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ include "vgpu.ownNamespaces" . }}]}
    # The API server checks this itself, so our outage never touches other pods.
    matchConditions:
      - name: uses-vgpu
        expression: >-
          {{- include "vgpu.asksForSlices" . | nindent 10 }}
          || ['vgpu.io/queue', 'vgpu.io/gang'].exists(key, key in object.metadata.?labels.orValue({}))
  # Only a pod's claims say whether it is ours. So any pod with one is let in when we do not answer.
  - name: pod-claims.vgpu.io
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    reinvocationPolicy: IfNeeded
    sideEffects: None
    timeoutSeconds: 5
    clientConfig:
      service: {name: vgpu-webhook, namespace: {{ .Release.Namespace }}, path: /pod-claims}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ include "vgpu.ownNamespaces" . }}]}
    matchConditions:
      - name: has-claims
        expression: object.spec.?resourceClaims.orValue([]).size() > 0
  # Checks the amounts, and saves those in `capacity`, which the API server may drop.
  - name: claims.vgpu.io
    {{- include "vgpu.webhookCall" . | nindent 4 }}
    clientConfig:
      service: {name: vgpu-webhook, namespace: {{ .Release.Namespace }}, path: /claims}
    rules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [resourceclaims, resourceclaimtemplates]
    matchConditions:
      # An empty list comes as null, on which the next condition would fail.
      - name: has-requests
        expression: object.?spec.?spec.or(object.?spec).?devices.?requests.orValue(null) != null
      - name: asks-for-our-gpus
        expression: >-
          object.?spec.?spec.or(object.?spec).?devices.?requests.orValue([]).exists(r,
          r.?exactly.?deviceClassName.orValue('') == 'gpu.vgpu.io')
      - name: is-new-or-applied-again
        expression: oldObject == null || object.?spec != oldObject.?spec
  # Keeps two schedulers from giving one device to two claims.
  - name: devices.vgpu.io
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 1
    clientConfig:
      service: {name: vgpu-webhook, namespace: {{ .Release.Namespace }}, path: /devices}
    rules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [resourceclaims/status]
    matchConditions:
      - name: allocates-another-drivers-device
        expression: >-
          oldObject.?status.?allocation.orValue(null) == null &&
          object.?status.?allocation.?devices.?results.orValue(null) != null &&
          object.status.allocation.devices.results.exists(r, r.driver != 'gpu.vgpu.io')
  # These hide the GPUs from a pod that asks for none, and let it in when we do not answer.
  # A selector has no "or", so there are two. No namespace matches both.
  - name: queued.no-gpu.vgpu.io
    {{- include "vgpu.noGpuCall" (dict "root" . "adopted" false) | nindent 4 }}
    namespaceSelector:
      matchExpressions:
        - {key: vgpu.io/queue, operator: Exists}
        {{- if eq .Values.adopt "everywhere" }}
        - {key: vgpu.io/adopt, operator: In, values: ["false"]}
        {{- else if ne .Values.adopt "never" }}
        - {key: vgpu.io/adopt, operator: NotIn, values: ["true"]}
        {{- end }}
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ include "vgpu.ownNamespaces" . }}]}
  {{- if ne .Values.adopt "never" }}
  - name: adopted.no-gpu.vgpu.io
    {{- include "vgpu.noGpuCall" (dict "root" . "adopted" true) | nindent 4 }}
    namespaceSelector:
      matchExpressions:
        {{- include "vgpu.adoptedNamespaces" . | trim | nindent 8 }}
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ include "vgpu.ownNamespaces" . }}]}
  {{- end }}
  # Puts back what we rewrote, when a manifest is applied again. It gets only updates that the API
  # server would refuse without it, so no other waits for us.
  - name: reapply.vgpu.io
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 5
    clientConfig:
      service: {name: vgpu-webhook, namespace: {{ .Release.Namespace }}, path: /reapply}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
    matchConditions:
      - name: undoes-a-rewrite
        expression: >-
          object.spec != oldObject.spec && (
          object.spec.?schedulerName != oldObject.spec.?schedulerName ||
          object.spec.?nodeName != oldObject.spec.?nodeName ||
          (has(object.spec.nodeName) && object.spec.?affinity != oldObject.spec.?affinity) ||
          oldObject.spec.?tolerations.orValue([]).exists(t, t.?effect.orValue('') == 'NoSchedule' &&
          !(t in object.spec.?tolerations.orValue([]))) ||
          ['containers', 'initContainers'].exists(kind,
          object.spec[?kind].orValue([]).map(c, [c.?resources, c.?env]) !=
          oldObject.spec[?kind].orValue([]).map(c, [c.?resources, c.?env])))
  # Refuses another scheduler's Binding while it is our turn on a contested node. Without rules it is
  # never called. The operator adds those, for the nodes in question, and removes them.
  - name: bar.vgpu.io
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 3
    clientConfig:
      service: {name: vgpu-webhook, namespace: {{ .Release.Namespace }}, path: /bar}
