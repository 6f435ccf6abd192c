{{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
{{- $constraints := dict "vgpu-agent" "privileged" }}
{{- if .Values.preload.enabled }}
{{- $_ := set $constraints "vgpu-preload" "hostmount-anyuid" }}
{{- end }}
{{- range $account, $constraint := $constraints }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $account }}-scc
  namespace: {{ $.Release.Namespace }}
rules:
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [{{ $constraint }}]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $account }}-scc
  namespace: {{ $.Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $account }}-scc}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
{{- end }}
