# For a cluster with Kueue: says at once what Kueue cannot do for slices. See docs/kueue.md.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vgpu-kueue-count
spec:
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: kueue.x-k8s.io/queue-name, operator: Exists}]
    resourceRules:
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [CREATE]}
      - {apiGroups: [apps], apiVersions: [v1], resources: [statefulsets], operations: [CREATE]}
  variables:
    - name: uncounted
      expression: >-
        (object.spec.template.spec.containers + object.spec.template.spec.?initContainers.orValue([]))
        .filter(c, has(c.resources.limits)
        && c.resources.limits.exists(r, r.startsWith('vgpu.io/') || r.startsWith('nvidia.com/gpu'))
        && !c.resources.limits.exists(r, r in ['vgpu.io/gpu', 'nvidia.com/gpu']))
  validations:
    - expression: size(variables.uncounted) == 0
      messageExpression: >-
        'Kueue reads the template as written, and counts no GPU for container '
        + variables.uncounted[0].name + '; write their number in its limits, as in vgpu.io/gpu: 1'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vgpu-kueue-count
spec:
  policyName: vgpu-kueue-count
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vgpu-kueue-topology
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [kueue.x-k8s.io]
        apiVersions: ["*"]
        resources: [resourceflavors]
        operations: [CREATE, UPDATE]
  validations:
    - expression: "!has(object.spec) || !has(object.spec.topologyName)"
      message: >-
        Kueue's topology mode chooses nodes by their totals, so it takes slots for GPUs and finds no
        nvidia.com/gpu; for vgpu's nodes, remove topologyName and use vgpu.io/gang-topology
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vgpu-kueue-topology
spec:
  policyName: vgpu-kueue-topology
  validationActions: [Warn]  # The flavor may be for other nodes.
