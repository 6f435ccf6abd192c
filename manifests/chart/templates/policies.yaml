apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vgpu-pods
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/status]
  variables:
    - name: bound
      expression: oldObject != null && oldObject.spec.?nodeName.orValue('') != ''
  validations:
    - expression: >-
        oldObject != null || object.spec.?nodeName.orValue('') == '' ||
        !{{ include "vgpu.asksForSlices" . | indent 8 | trim }}
      message: >-
        spec.nodeName bypasses the scheduler, so the pod would get no slice; use a nodeSelector
        on kubernetes.io/hostname
    - expression: >-
        oldObject == null || object.metadata.?annotations[?'vgpu.io/slices'] ==
        oldObject.metadata.?annotations[?'vgpu.io/slices']
      message: annotation vgpu.io/slices is the operator's; for another slice, recreate the pod
    - expression: >-
        oldObject == null || object.metadata.?annotations == oldObject.metadata.?annotations ||
        [object, oldObject].all(pod, pod.metadata.?annotations.orValue({}).all(key,
        !key.contains('.env.vgpu.io/') ||
        object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key]))
      message: >-
        an annotation under env.vgpu.io is the operator's; for another slice, recreate the pod
    - expression: >-
        oldObject == null || object.metadata.?annotations[?'vgpu.io/hold'] ==
        oldObject.metadata.?annotations[?'vgpu.io/hold'] ||
        (request.?subResource.orValue('') == 'status' && {{ include "vgpu.isOperator" . }})
      message: annotation vgpu.io/hold is the operator's
    - expression: >-
        !variables.bound || (['vgpu.io/queue', 'vgpu.io/gang'].all(key,
        object.metadata.?labels[?key] == oldObject.metadata.?labels[?key]) &&
        object.metadata.?annotations[?'vgpu.io/gang-min'] ==
        oldObject.metadata.?annotations[?'vgpu.io/gang-min'])
      message: the queue and gang of a bound pod cannot change; recreate the pod
    - expression: >-
        !variables.bound || object.metadata.?annotations[?'vgpu.io/preload'] ==
        oldObject.metadata.?annotations[?'vgpu.io/preload']
      message: annotation vgpu.io/preload of a bound pod cannot change; recreate the pod
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vgpu-bindings
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods/binding, bindings]
  validations:
    - expression: >-
        !object.metadata.?annotations.orValue({}).exists(key,
        key == 'vgpu.io/slices' || key.contains('.env.vgpu.io/')) ||
        {{ include "vgpu.isOperator" . }}
      message: >-
        only the operator assigns slices; remove the annotation vgpu.io/slices, and those under
        env.vgpu.io
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vgpu-agents
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: ["", vgpu.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [nodes/status, vgpunodes, vgpunodes/status]
  matchConditions:
    - name: by-an-agent
      expression: >-
        request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:vgpu-agent'
  validations:
    - expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) ==
        [object.metadata.name]
      message: an agent may write only its own Node and VGPUNode
    - expression: >-
        oldObject == null || (object.?spec == oldObject.?spec &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?annotations == oldObject.metadata.?annotations)
      message: an agent may not change a spec, labels or annotations
{{- range list "vgpu-pods" "vgpu-bindings" "vgpu-agents" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
spec:
  policyName: {{ . }}
  validationActions: [Deny]
{{- end }}
