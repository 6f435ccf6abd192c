{{- /*
What `helm test` runs. Whoever can create pods in this namespace can become the agent, so the
account and its roles last only as long as the test. All share the pod's name, because
`helm test --logs` asks for the log of every hook.
*/}}
{{- define "vgpu.testAccess" -}}
name: vgpu-test
annotations:
  helm.sh/hook: test
  helm.sh/hook-weight: "-1"
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "vgpu.testAccess" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "vgpu.testAccess" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [vgpu.io], resources: [vgpunodes], verbs: [list]}
  # To learn the release's namespace.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterrolebindings]
    resourceNames: [vgpu-agent]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "vgpu.testAccess" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, get, list, delete]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [vgpu-agent], verbs: [get]}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [vgpu-operator], verbs: [get]}
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- include "vgpu.testAccess" $ | nindent 2 }}
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: vgpu-test}
subjects:
  - {kind: ServiceAccount, name: vgpu-test, namespace: {{ $.Release.Namespace }}}
{{- end }}
---
apiVersion: v1
kind: Pod
metadata:
  name: vgpu-test
  namespace: {{ .Release.Namespace }}
  labels: {{- include "vgpu.labels" "test" | nindent 4 }}
  annotations:
    # It stays until the next test, for its log.
    helm.sh/hook: test
spec:
  serviceAccountName: vgpu-test
  restartPolicy: Never
  activeDeadlineSeconds: 280
  enableServiceLinks: false
  imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
  nodeSelector: {{ toJson .Values.operator.nodeSelector }}
  tolerations: {{ toJson .Values.operator.tolerations }}
  securityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: doctor
      image: {{ .Values.image | quote }}
      imagePullPolicy: {{ .Values.imagePullPolicy }}
      args: [doctor, --probe-sample]
      resources:
        requests: {cpu: 10m, memory: 128Mi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
