{{- $webhookPort := include "vgpu.webhookPort" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vgpu-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "vgpu.labels" "operator" | nindent 4 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels: {{- include "vgpu.labels" "operator" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "vgpu.labels" "operator" | nindent 8 }}
        vgpu.io/webhook-port: "{{ $webhookPort }}"
    spec:
      serviceAccountName: vgpu-operator
      priorityClassName: system-cluster-critical
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.operator.nodeSelector }}
      tolerations: {{ toJson .Values.operator.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "vgpu.labels" "operator" | nindent 14 }}
      securityContext:
        # The user is the image's, or the one that the platform chooses.
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - operator
            - --http-port=8080
            - --webhook-port={{ $webhookPort }}
            - --kube-qps={{ .Values.operator.kubeQPS }}
            - --kube-burst={{ .Values.operator.kubeBurst }}
            - --log-format={{ .Values.logFormat }}
            {{- range .Values.operator.schedulerAliases }}
            - --scheduler-alias={{ . }}
            {{- end }}
            {{- range .Values.tolerate }}
            - --tolerate={{ . }}
            {{- end }}
            - {{ printf "--dialects=%s" (toJson .Values.dialects) | quote }}
            {{- if include "vgpu.autoscales" . }}
            - {{ printf "--autoscaling=%s" (toJson .Values.autoscaling) | quote }}
            {{- end }}
            {{- if .Values.gpuOperator }}
            - --gpu-operator
            {{- end }}
            {{- with .Values.runtimeClassName }}
            - --runtime-class={{ . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: webhook, containerPort: {{ $webhookPort }}}
          {{- include "vgpu.probes" . | nindent 10 }}
          lifecycle:
            # Webhook calls still arrive until the Service has dropped this pod.
            preStop:
              sleep: {seconds: 2}
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {medium: Memory}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vgpu-operator
  namespace: {{ .Release.Namespace }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "vgpu.labels" "operator" | nindent 6 }}
