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
    - name: byOperator
      expression: >-
        oldObject != null &&
        request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:vgpu-operator'
    # One that runs outside the cluster counts too.
    - name: byAnyOperator
      expression: >-
        request.?subResource.orValue('') == 'status' && {{ include "vgpu.isOperator" . }}
    - name: resizes
      expression: >-
        oldObject != null && object.metadata.?annotations[?'vgpu.io/resize-record'] !=
        oldObject.metadata.?annotations[?'vgpu.io/resize-record']
  validations:
    - expression: >-
        oldObject != null || object.spec.?nodeName.orValue('') == '' ||
        !{{ include "vgpu.needsSlices" . | indent 8 | trim }}
      message: >-
        spec.nodeName bypasses the scheduler, so the pod would get no slice; use a nodeSelector
        on kubernetes.io/hostname
    # The API server does not call us for a pod that had no GPUs when it was our turn.
    - expression: >-
        oldObject != null || object.spec.?schedulerName.orValue('') != 'default-scheduler' ||
        !{{ include "vgpu.needsSlices" . | indent 8 | trim }}
      message: >-
        kube-scheduler cannot place slices, and vgpu's webhook did not see this pod's, as when a
        later webhook adds them; give the pod the label vgpu.io/queue, or schedulerName vgpu and a
        limit of vgpu.io/gpu
    - expression: >-
        oldObject == null || object.metadata.?annotations[?'vgpu.io/slices'] ==
        oldObject.metadata.?annotations[?'vgpu.io/slices'] ||
        (variables.bound && variables.resizes && variables.byAnyOperator)
      message: annotation vgpu.io/slices is the operator's; for more or less memory, use vgpu resize
    - expression: "!variables.resizes || (variables.bound && variables.byAnyOperator)"
      message: annotation vgpu.io/resize-record is the operator's; use vgpu resize
    - expression: >-
        oldObject == null || object.metadata.?annotations[?'vgpu.io/asked'] ==
        oldObject.metadata.?annotations[?'vgpu.io/asked']
      message: annotation vgpu.io/asked is the webhook's; to ask for something else, recreate the pod
    - expression: >-
        oldObject == null || object.metadata.?annotations == oldObject.metadata.?annotations ||
        [object, oldObject].all(pod, pod.metadata.?annotations.orValue({}).all(key,
        !key.contains('.env.vgpu.io/') ||
        object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key]))
      message: >-
        an annotation under env.vgpu.io is the operator's; for another slice, recreate the pod
    - expression: >-
        oldObject == null || object.metadata.?annotations[?'vgpu.io/hold'] ==
        oldObject.metadata.?annotations[?'vgpu.io/hold'] || variables.byAnyOperator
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
    - expression: >-
        !variables.byOperator || object.metadata.?annotations == oldObject.metadata.?annotations ||
        [object, oldObject].all(pod, pod.metadata.?annotations.orValue({}).all(key,
        key.startsWith('vgpu.io/') ||
        object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key]))
      message: the operator may change only annotations under vgpu.io
    - expression: >-
        !variables.byOperator || object.metadata.?labels == oldObject.metadata.?labels ||
        [object, oldObject].all(pod, pod.metadata.?labels.orValue({}).all(key,
        key == 'vgpu.io/untracked' ||
        object.metadata.?labels[?key] == oldObject.metadata.?labels[?key] ||
        (key == 'batch.kubernetes.io/controller-uid' && has(oldObject.metadata.deletionTimestamp) &&
        !object.metadata.?labels[?key].hasValue())))
      message: >-
        the operator may change only the label vgpu.io/untracked, and take a terminating pod out
        of its Job
    - expression: >-
        !variables.byOperator || object.metadata.?finalizers == oldObject.metadata.?finalizers ||
        (oldObject.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'Job') &&
        object.metadata.?finalizers.orValue([]).filter(f, f != 'batch.kubernetes.io/job-tracking') ==
        oldObject.metadata.?finalizers.orValue([]).filter(f, f != 'batch.kubernetes.io/job-tracking'))
      message: the operator may change only the finalizer by which a Job tracks its pod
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
        key in ['vgpu.io/slices', 'vgpu.io/resize-record'] || key.contains('.env.vgpu.io/')) ||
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
        resources: [nodes/status, vgpunodes, vgpunodes/status, vgpuactivities]
  matchConditions:
    - name: by-an-agent
      expression: >-
        request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:vgpu-agent'
  validations:
    - expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) ==
        [object.metadata.name]
      message: an agent may write only its own Node and VGPUNode, and its own VGPUActivity
    - expression: >-
        oldObject == null || (object.?spec == oldObject.?spec &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?annotations == oldObject.metadata.?annotations)
      message: an agent may not change a spec, labels or annotations
    - expression: >-
        request.resource.resource != 'nodes' || ['capacity', 'allocatable'].all(side,
        [object, oldObject].all(node, node.?status[?side].orValue({}).all(name,
        name.startsWith('vgpu.io/') || name == 'nvidia.com/gpu.sliced' ||
        object.?status[?side][?name] == oldObject.?status[?side][?name] ||
        (name.contains('/') && !object.?status[?side][?name].hasValue() &&
        string(oldObject.status[side][name]) == '0'))))
      message: an agent may change only its own resources, and remove another plugin's at zero
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vgpu-quota-order
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: ["", batch, apps]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [resourcequotas/status, jobs/status, replicasets/status, statefulsets/status]
  matchConditions:
    - name: by-the-operator
      expression: >-
        request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:vgpu-operator'
  validations:
    - expression: >-
        object.?status == oldObject.?status &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        [object, oldObject].all(each, each.metadata.?annotations.orValue({}).all(key,
        key in ['vgpu.io/quota-order', 'vgpu.io/woken'] ||
        object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key]))
      message: the operator may change only the annotations vgpu.io/quota-order and vgpu.io/woken
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vgpu-claims
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [resourceclaims, resourceclaims/status]
  variables:
    - name: hasOurGpus
      expression: >-
        object.?status.?allocation.?devices.?results.orValue([]).exists(r, r.driver == 'gpu.vgpu.io')
    - name: finalizer
      expression: "'resource.kubernetes.io/delete-protection'"
  validations:
    - expression: >-
        !variables.hasOurGpus || (oldObject.?status.?allocation.hasValue() &&
        object.status.?reservedFor.orValue([]).all(pod,
        pod in oldObject.status.?reservedFor.orValue([]))) || {{ include "vgpu.isOperator" . }}
      message: only the operator hands out gpu.vgpu.io; give the pod the schedulerName vgpu
    - expression: >-
        !variables.hasOurGpus || variables.finalizer in object.metadata.?finalizers.orValue([]) ||
        !(variables.finalizer in oldObject.metadata.?finalizers.orValue([])) ||
        {{ include "vgpu.isOperator" . }}
      message: the claim still has its GPUs; delete its pods, and Kubernetes removes the finalizer
    - expression: >-
        request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:vgpu-operator' ||
        (object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?finalizers.orValue([]).filter(f, f != variables.finalizer) ==
        oldObject.metadata.?finalizers.orValue([]).filter(f, f != variables.finalizer) &&
        [object, oldObject].all(claim, claim.metadata.?annotations.orValue({}).all(key,
        key == 'vgpu.io/takeover' ||
        object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])))
      message: the operator may change only a claim's status, its finalizer and vgpu.io/takeover
{{- range list "vgpu-pods" "vgpu-bindings" "vgpu-agents" "vgpu-quota-order" "vgpu-claims" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
spec:
  policyName: {{ . }}
  validationActions: [Deny]
{{- end }}
