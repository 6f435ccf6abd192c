apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: vgpu-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "vgpu.labels" "agent" | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "vgpu.labels" "agent" | nindent 6 }}
  updateStrategy:
    # With a surge, the old agent's leaving would make the kubelet drop the new one.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  template:
    metadata:
      labels: {{- include "vgpu.labels" "agent" | nindent 8 }}
    spec:
      serviceAccountName: vgpu-agent
      priorityClassName: system-node-critical
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ include "vgpu.nodeSelector" . | fromJson | merge dict (.Values.agent.nodeSelector | default dict) | toJson }}
      tolerations: {{ toJson .Values.agent.tolerations }}
      # NVML names processes by their host IDs, and the watchdog reads their cgroups.
      hostPID: true
      containers:
        - name: agent
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - agent
            - --http-port=8080
            - --host-root=/host
            - --state-dir={{ .Values.agent.stateDir }}
            - --cdi={{ .Values.agent.cdi }}
            - --log-format={{ .Values.logFormat }}
            {{- if .Values.runtimeClassName }}
            - --has-runtime-class
            {{- end }}
            {{- if not .Values.preload.enabled }}
            - --no-preload
            {{- end }}
            {{- with .Values.agent.driverRoot }}
            - --driver-root={{ . }}
            {{- end }}
            {{- with .Values.agent.simulate }}
            - {{ printf "--simulate=%s" . | quote }}
            {{- end }}
            {{- range keys .Values.dialects.resourceAliases | sortAlpha }}
            - --rival-resource={{ . }}
            {{- end }}
            {{- range .Values.agent.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          env:
            - name: VGPU_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: http, containerPort: 8080}
          {{- include "vgpu.probes" . | nindent 10 }}
          resources: {{- toYaml .Values.agent.resources | nindent 12 }}
          securityContext:
            {{- if .Values.agent.simulate }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            {{- else }}
            # To open the GPUs without NVIDIA's runtime, and to set the driver's memory limits.
            privileged: true
            {{- end }}
            # The kubelet's sockets are root's.
            runAsUser: 0
            readOnlyRootFilesystem: true
          volumeMounts:
            # To register with the kubelet, and to ask it which pod it is admitting.
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            # The kubelet finds our DRA driver here.
            - {name: plugins-registry, mountPath: /var/lib/kubelet/plugins_registry}
            # What each container was given, and the files that are mounted into it.
            - {name: state, mountPath: {{ .Values.agent.stateDir | quote }}}
            # The driver's library, CDI specs, the runtime's settings and cgroups, also later ones.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            # The agent writes a CDI spec for each claim, and beside the GPU Operator one of GPUs.
            - {name: cdi, mountPath: /host/run/cdi}
      volumes:
        - name: device-plugins
          hostPath: {path: {{ .Values.agent.devicePluginsDir | quote }}, type: Directory}
        - name: pod-resources
          hostPath: {path: "{{ .Values.agent.kubeletDir }}/pod-resources", type: Directory}
        - name: plugins-registry
          hostPath: {path: "{{ .Values.agent.kubeletDir }}/plugins_registry", type: DirectoryOrCreate}
        - name: state
          hostPath: {path: {{ .Values.agent.stateDir | quote }}, type: DirectoryOrCreate}
        - name: host
          hostPath: {path: /}
        - name: cdi
          hostPath: {path: /run/cdi, type: DirectoryOrCreate}
