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

{{- define "vgpu.autoscales" -}}
{{ if (.Values.autoscaling | default dict).nodeTemplates }}true{{ end }}
{{- end }}

{{- define "vgpu.ownNamespaces" -}}
{{ .Release.Namespace }}{{ if include "vgpu.autoscales" . }}, vgpu-stand-ins{{ end }}
{{- end }}
