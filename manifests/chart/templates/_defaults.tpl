{{/*
`helm upgrade --reuse-values` does not read this chart's values.yaml, so a value that an earlier
release lacks has its default here too.
*/}}

{{- define "vgpu.webhookPort" -}}
{{ .Values.operator.webhookPort | default 10250 | int }}
{{- end }}

{{- define "vgpu.allowNamespaces" -}}
{{- $usual := list "monitoring" "prometheus" "kube-prometheus-stack" "kube-system" "cattle-monitoring-system" "gke-gmp-system" "gmp-system" "openshift-monitoring" "openshift-user-workload-monitoring" -}}
{{ dig "allowNamespaces" $usual .Values.monitoring | toJson }}
{{- end }}
