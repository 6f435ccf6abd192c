{{- if dig "networkPolicy" true .Values.monitoring }}
{{- $webhookPort := include "vgpu.webhookPort" . }}
{{- range $part := list "operator" "agent" }}
---
# /metrics names every tenant's pods. No policy applies to the kubelet's probes.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vgpu-{{ $part }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "vgpu.labels" $part | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "vgpu.labels" $part | nindent 6 }}
      {{- if eq $part "operator" }}
      # While the port changes, the old pods must still be reached. Some network plugins
      # do not know ports by name.
      vgpu.io/webhook-port: "{{ $webhookPort }}"
      {{- end }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{protocol: TCP, port: 8080}]
      from:
        # The pod of `vgpu doctor --probe` asks the agent from this namespace.
        - podSelector: {}
        {{- with include "vgpu.allowNamespaces" $ | fromJsonArray }}
        # Only the API server sets this label.
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
        {{- end }}
        {{- range $.Values.monitoring.allowCIDRs }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
    {{- if eq $part "operator" }}
    # From anywhere, because no selector can name the API server.
    - ports: [{protocol: TCP, port: {{ $webhookPort }}}]
    {{- end }}
{{- end }}
{{- end }}
