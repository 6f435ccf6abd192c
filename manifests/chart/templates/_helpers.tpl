{{- define "vgpu.labels" -}}
app.kubernetes.io/name: vgpu
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "vgpu.probes" -}}
livenessProbe:
  httpGet: {path: /healthz, port: http}
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 2
  timeoutSeconds: 10
{{- end }}

{{/* A CEL expression: whether the pod in `object` names one of our resources. */}}
{{- define "vgpu.asksForSlices" -}}
(object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
c.?resources.?limits.orValue({}).exists(name, name.startsWith('vgpu.io/')) ||
c.?resources.?requests.orValue({}).exists(name, name.startsWith('vgpu.io/')))
{{- end }}

{{/* A CEL expression: whether it asks for more than zero of one. */}}
{{- define "vgpu.needsSlices" -}}
(object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
c.?resources.?limits.orValue({}).exists(name,
name.startsWith('vgpu.io/') && string(c.resources.limits[name]) != '0'))
{{- end }}

{{/* A CEL expression. By permission too, so that an administrator can run the operator from a laptop. */}}
{{- define "vgpu.isOperator" -}}
(request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:vgpu-operator' || authorizer.group('vgpu.io').resource('vgpunodes').subresource('status').check('patch').allowed())
{{- end }}

{{- define "vgpu.nodeSelector" -}}
{{- $label := splitList "=" .Values.agent.nodeLabel -}}
{{ dict (first $label) (last $label) | toJson }}
{{- end }}

{{- define "vgpu.webhookCall" -}}
admissionReviewVersions: [v1]
failurePolicy: Fail
reinvocationPolicy: IfNeeded
sideEffects: None
timeoutSeconds: 10
{{- end }}

{{/* The matchExpressions of a namespaceSelector. */}}
{{- define "vgpu.adoptedNamespaces" -}}
{{- if eq .Values.adopt "everywhere" }}
- {key: vgpu.io/adopt, operator: NotIn, values: ["false"]}
- {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
{{- else }}
- {key: vgpu.io/adopt, operator: In, values: ["true"]}
{{- end }}
{{- end }}

{{/*
A webhook for pods that ask nobody for a GPU, all but its name and its namespaces. It also takes
such a pod once a later webhook has given it GPUs: the API server calls no new webhook then.
*/}}
{{- define "vgpu.noGpuCall" -}}
{{- $adopted := .adopted -}}
{{- with .root -}}
admissionReviewVersions: [v1]
failurePolicy: Ignore
reinvocationPolicy: IfNeeded
sideEffects: None
timeoutSeconds: 1
clientConfig:
  service: {name: vgpu-webhook, namespace: {{ .Release.Namespace }}, path: /{{ if $adopted }}adopted-{{ end }}no-gpu}
rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
matchConditions:
  - name: no-slices-that-were-admitted
    expression: >-
      !{{ include "vgpu.asksForSlices" . | indent 6 | trim }}
      || (oldObject == null && object.spec.?schedulerName.orValue('') == 'default-scheduler' &&
      {{ include "vgpu.needsSlices" . | indent 6 | trim }})
  - name: no-claims
    expression: object.spec.?resourceClaims.orValue([]).size() == 0
  - name: no-gpus-of-another-plugin
    expression: >-
      !(object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
      c.?resources.?limits.orValue({}).exists(name, string(c.resources.limits[name]) != '0' &&
      name != 'nvidia.com/gpu.sliced' &&
      (name in {{ keys .Values.dialects.resourceAliases | sortAlpha | toJson }} ||
      name.matches('^nvidia[.]com/|(?i:gpu|cuda)'))))
      || {{ include "vgpu.needsSlices" . | indent 6 | trim }}
      {{- if $adopted }}
      || ({{ include "vgpu.escapedAdoption" . | indent 6 | trim }})
      {{- end }}
  # KAI's request is an annotation, which means something only to its scheduler.
  - name: no-gpus-of-another-scheduler
    expression: >-
      object.spec.?schedulerName.orValue('') in ['', 'default-scheduler', 'vgpu'] ||
      !['gpu-memory', 'gpu-fraction'].exists(key, key in object.metadata.?annotations.orValue({}))
  - name: not-all-privileged
    expression: >-
      (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([]) +
      object.spec.?ephemeralContainers.orValue([])).exists(c,
      !c.?securityContext.?privileged.orValue(false))
{{- end }}
{{- end }}

{{/* A CEL expression: whether a new pod has GPUs that adopt.vgpu.io would have taken. */}}
{{- define "vgpu.escapedAdoption" -}}
oldObject == null && object.spec.?schedulerName.orValue('') in ['default-scheduler', 'vgpu'] &&
object.metadata.?labels[?'vgpu.io/adopt'].orValue('') != 'false' &&
object.metadata.?labels[?'app'].orValue('') != 'nvidia-device-plugin-validator' &&
!('kubernetes.io/config.mirror' in object.metadata.?annotations.orValue({})) &&
(object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
c.?resources.?limits.orValue({}).exists(name, string(c.resources.limits[name]) != '0' &&
(name in {{ keys .Values.dialects.resourceAliases | sortAlpha | toJson }} ||
name.matches('^(nvidia[.]com/(gpu|mig-)|volcano[.]sh/vgpu-|(koordinator[.]sh|kubernetes[.]io)/gpu)'))))
{{- end }}

{{/* A CEL expression: whether the pod in `object` is written for another project. */}}
{{- define "vgpu.speaksADialect" -}}
object.spec.?schedulerName.orValue('') in {{ toJson .Values.dialects.schedulers }} ||
(object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
[c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(side,
side.exists(name, name in {{ keys .Values.dialects.resourceAliases | sortAlpha | toJson }} ||
name.matches('^(nvidia[.]com/|volcano[.]sh/vgpu-|(koordinator[.]sh|kubernetes[.]io)/gpu)')))) ||
object.metadata.?annotations.orValue({}).exists(key,
key.matches('^(gpu-memory($|[.])|gpu-fraction|(nvidia[.]com|kai[.]scheduler)/container[.]|hami[.]io/.*-policy$|nvidia[.]com/((no)?use-gpu|numa-bind|vgpu-mode))'))
{{- end }}
