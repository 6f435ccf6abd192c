{{- if include "vgpu.autoscales" . }}
# The operator may create pods only here, where there is no secret, and no pod can be privileged.
apiVersion: v1
kind: Namespace
metadata:
  name: vgpu-stand-ins
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vgpu-stand-ins
  namespace: vgpu-stand-ins
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vgpu-stand-ins
  namespace: vgpu-stand-ins
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: vgpu-stand-ins}
subjects:
  - {kind: ServiceAccount, name: vgpu-operator, namespace: {{ .Release.Namespace }}}
---
# The policy vgpu-autoscaling narrows this to our own marks.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vgpu-autoscaling
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vgpu-autoscaling
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: vgpu-autoscaling}
subjects:
  - {kind: ServiceAccount, name: vgpu-operator, namespace: {{ .Release.Namespace }}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vgpu-autoscaling
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: by-the-operator
      expression: >-
        request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:vgpu-operator'
  variables:
    - name: taints
      expression: "['startup-taint.cluster-autoscaler.kubernetes.io/vgpu', 'vgpu.io/spare']"
  validations:
    - expression: >-
        [object, oldObject].all(node, node.metadata.?labels.orValue({}).all(key,
        key in ['vgpu.io/node-template', 'vgpu.io/started'] ||
        object.metadata.?labels[?key] == oldObject.metadata.?labels[?key]) &&
        node.metadata.?annotations.orValue({}).all(key, key in ['vgpu.io/kept',
        'cluster-autoscaler.kubernetes.io/scale-down-disabled', 'karpenter.sh/do-not-disrupt'] ||
        object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key]))
      message: the operator may change only the labels and annotations that steer an autoscaler
    - expression: >-
        object.spec.?taints.orValue([]).filter(t, !(t.key in variables.taints)) ==
        oldObject.spec.?taints.orValue([]).filter(t, !(t.key in variables.taints)) &&
        object.spec.?taints.orValue([]).all(t,
        t.effect == 'PreferNoSchedule' || t in oldObject.spec.?taints.orValue([]))
      message: the operator may change only its own taints, which keep no pod away
    - expression: >-
        ['unschedulable', 'providerID', 'podCIDR', 'podCIDRs'].all(field,
        object.spec[?field] == oldObject.spec[?field]) &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
      message: the operator may not cordon a node, or change what it is or who owns it
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vgpu-autoscaling
spec:
  policyName: vgpu-autoscaling
  validationActions: [Deny]
{{- end }}
