{{- range list "vgpu-operator" "vgpu-agent" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ . }}
  namespace: {{ $.Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ . }}}
subjects:
  - {kind: ServiceAccount, name: {{ . }}, namespace: {{ $.Release.Namespace }}}
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vgpu-operator
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods/binding, pods/eviction, events], verbs: [create]}
  # The policy vgpu-pods narrows this to our own keys and the finalizer of Jobs.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  # The policy vgpu-quota-order narrows these three to annotations of our own.
  - {apiGroups: [""], resources: [resourcequotas/status], verbs: [patch]}
  - {apiGroups: [batch], resources: [jobs/status], verbs: [patch]}
  - {apiGroups: [apps], resources: [replicasets/status, statefulsets/status], verbs: [patch]}
  - {apiGroups: [""], resources: [nodes, namespaces, resourcequotas, limitranges], verbs: [list, watch]}
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [list, watch, patch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csinodes, csidrivers, csistoragecapacities, volumeattachments]
    verbs: [list, watch]
  # The policy vgpu-claims narrows the first rule's writes to a finalizer and an annotation.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list, watch, patch, update]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status], verbs: [patch, update]}
  # From Kubernetes 1.36, writing an allocation or a reservation takes this too.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/binding], verbs: [patch, update]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [get, list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices, devicetaintrules], verbs: [list, watch]}
  - {apiGroups: [vgpu.io], resources: [vgpunodes, vgpuqueues], verbs: [list, watch]}
  - {apiGroups: [vgpu.io], resources: [vgpunodes/status, vgpuqueues/status], verbs: [patch]}
  - {apiGroups: [vgpu.io], resources: [vgpureservations, vgpuactivities], verbs: [list, watch]}
  - {apiGroups: [vgpu.io], resources: [vgpureservations/status], verbs: [patch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list, watch]}
  - apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io, scheduling.sigs.k8s.io, scheduling.run.ai, scheduling.k8s.io]
    resources: [podgroups]
    verbs: [list, watch]
  - {apiGroups: [scheduling.volcano.sh], resources: [podgroups, podgroups/status], verbs: [patch]}
  - {apiGroups: [scheduling.k8s.io], resources: [podgroups/status], verbs: [patch]}
  # The owners of pods, from which gangs and queues are read.
  - {apiGroups: [apps], resources: [replicasets, deployments, statefulsets], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get]}
  - apiGroups: [kubeflow.org]
    resources: [mpijobs, pytorchjobs, tfjobs, xgboostjobs, jaxjobs, notebooks, scheduledworkflows]
    verbs: [get]
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [get]}
  - {apiGroups: [ray.io], resources: [rayclusters, rayjobs, rayservices], verbs: [get]}
  - {apiGroups: [serving.knative.dev], resources: [revisions], verbs: [get]}
  - {apiGroups: [argoproj.io], resources: [workflows], verbs: [get]}
  - {apiGroups: [sparkoperator.k8s.io], resources: [sparkapplications], verbs: [get]}
  - {apiGroups: [machinelearning.seldon.io], resources: [seldondeployments], verbs: [get]}
  - {apiGroups: [tekton.dev], resources: [taskruns, pipelineruns], verbs: [get]}
  - {apiGroups: [kubevirt.io], resources: [virtualmachineinstances], verbs: [get]}
  - {apiGroups: [workspace.devfile.io], resources: [devworkspaces], verbs: [get]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [vgpu-webhook]
    verbs: [list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vgpu-operator
  namespace: {{ .Release.Namespace }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [vgpu-operator]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [vgpu-webhook]
    verbs: [list, watch, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vgpu-operator
  namespace: {{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: vgpu-operator}
subjects:
  - {kind: ServiceAccount, name: vgpu-operator, namespace: {{ .Release.Namespace }}}
---
# The policy vgpu-agents narrows these writes to the agent's own node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vgpu-agent
rules:
  - {apiGroups: [""], resources: [pods, nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [vgpu.io], resources: [vgpunodes], verbs: [list, watch, create, patch]}
  - {apiGroups: [vgpu.io], resources: [vgpunodes/status], verbs: [patch]}
  - {apiGroups: [vgpu.io], resources: [vgpuactivities], verbs: [create, patch]}
  - {apiGroups: [vgpu.io], resources: [vgpuprofiles], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
