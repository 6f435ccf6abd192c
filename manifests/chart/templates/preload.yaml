{{- if .Values.preload.enabled }}
# It has no role, but on OpenShift it has an SCC that other pods must not get.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vgpu-preload
  namespace: {{ .Release.Namespace }}
---
# The agent never waits for this. Until it has run, the node takes no part-GPU slices.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: vgpu-preload
  namespace: {{ .Release.Namespace }}
  labels: {{- include "vgpu.labels" "preload" | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "vgpu.labels" "preload" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "vgpu.labels" "preload" | nindent 8 }}
    spec:
      serviceAccountName: vgpu-preload
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 1
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ include "vgpu.nodeSelector" . }}
      tolerations: {{ toJson .Values.agent.tolerations }}
      containers:
        - name: copy
          image: {{ .Values.preload.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command:
            - sh
            - -ec
            - |
              while true; do
                if ! [ "${copied-}" ] || ! [ -f /delivered/libvgpu.so ]; then
                  cp "$LIBRARY" /delivered/draft
                  mv /delivered/draft /delivered/libvgpu.so
                  copied=yes
                fi
                sleep 60
              done
          env:
            - {name: LIBRARY, value: {{ .Values.preload.library | quote }}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          resources:
            requests: {cpu: 1m, memory: 8Mi}
          securityContext:
            runAsUser: 0
            {{- if not (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
            # With a level of its own, as by default, a pod could not replace the last one's copy.
            seLinuxOptions: {level: s0}
            {{- end }}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: delivered, mountPath: /delivered}
      volumes:
        - name: delivered
          hostPath: {path: "{{ .Values.agent.stateDir }}/delivered", type: DirectoryOrCreate}
{{- end }}
