# Rendered from manifests/chart by `make manifests`. Apply crds/ first.
---
# Source: vgpu/templates/probe.yaml
# A pod takes its preemptionPolicy from its class, and cannot set another.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: vgpu-probe
description: For the pod of `vgpu doctor --probe`, which evicts nobody and makes way for others.
# Below -10, the Cluster Autoscaler adds no node for a pod.
value: -100
preemptionPolicy: Never

---
# Source: vgpu/templates/namespace.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: vgpu-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
# Source: vgpu/templates/network.yaml
# /metrics names every tenant's pods. No policy applies to the kubelet's probes.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vgpu-operator
  namespace: vgpu-system
  labels:
    app.kubernetes.io/name: vgpu
    app.kubernetes.io/component: operator
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: vgpu
      app.kubernetes.io/component: operator
      # While the port changes, the old pods must still be reached. Some network plugins
      # do not know ports by name.
      vgpu.io/webhook-port: "10250"
  policyTypes: [Ingress]
  ingress:
    - ports: [{protocol: TCP, port: 8080}]
      from:
        # The pod of `vgpu doctor --probe` asks the agent from this namespace.
        - podSelector: {}
        # Only the API server sets this label.
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: ["monitoring","prometheus","kube-prometheus-stack","kube-system","cattle-monitoring-system","gke-gmp-system","gmp-system","openshift-monitoring","openshift-user-workload-monitoring"]}
    # From anywhere, because no selector can name the API server.
    - ports: [{protocol: TCP, port: 10250}]
---
# Source: vgpu/templates/network.yaml
# /metrics names every tenant's pods. No policy applies to the kubelet's probes.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vgpu-agent
  namespace: vgpu-system
  labels:
    app.kubernetes.io/name: vgpu
    app.kubernetes.io/component: agent
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: vgpu
      app.kubernetes.io/component: agent
  policyTypes: [Ingress]
  ingress:
    - ports: [{protocol: TCP, port: 8080}]
      from:
        # The pod of `vgpu doctor --probe` asks the agent from this namespace.
        - podSelector: {}
        # Only the API server sets this label.
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: ["monitoring","prometheus","kube-prometheus-stack","kube-system","cattle-monitoring-system","gke-gmp-system","gmp-system","openshift-monitoring","openshift-user-workload-monitoring"]}

---
# Source: vgpu/templates/namespace.yaml
# GKE admits pods of these priority classes only where a quota names them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: vgpu-critical-pods
  namespace: vgpu-system
spec:
  hard: {pods: "100k"}
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [system-cluster-critical, system-node-critical]

---
# Source: vgpu/templates/operator.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vgpu-operator
  namespace: vgpu-system
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: vgpu
      app.kubernetes.io/component: operator

---
# Source: vgpu/templates/preload.yaml
# It has no role, but on OpenShift it has an SCC that other pods must not get.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vgpu-preload
  namespace: vgpu-system
---
# Source: vgpu/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vgpu-operator
  namespace: vgpu-system
---
# Source: vgpu/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vgpu-agent
  namespace: vgpu-system
---
# Source: vgpu/templates/rbac.yaml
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
# Source: vgpu/templates/rbac.yaml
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

---
# Source: vgpu/templates/viewer.yaml
# For tenants, so it reads only what names no pod. A VGPUNode does name pods and containers.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vgpu-viewer
rules:
  - apiGroups: [vgpu.io]
    resources: [vgpuqueues, vgpureservations, vgpuactivities]
    verbs: [get, list, watch]

---
# Source: vgpu/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vgpu-operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: vgpu-operator}
subjects:
  - {kind: ServiceAccount, name: vgpu-operator, namespace: vgpu-system}
---
# Source: vgpu/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vgpu-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: vgpu-agent}
subjects:
  - {kind: ServiceAccount, name: vgpu-agent, namespace: vgpu-system}
---
# Source: vgpu/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vgpu-operator
  namespace: vgpu-system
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
# Source: vgpu/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vgpu-operator
  namespace: vgpu-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: vgpu-operator}
subjects:
  - {kind: ServiceAccount, name: vgpu-operator, namespace: vgpu-system}
---
# Source: vgpu/templates/webhook.yaml
apiVersion: v1
kind: Service
metadata:
  name: vgpu-webhook
  namespace: vgpu-system
  labels:
    app.kubernetes.io/name: vgpu
    app.kubernetes.io/component: operator
spec:
  selector:
    app.kubernetes.io/name: vgpu
    app.kubernetes.io/component: operator
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
# Source: vgpu/templates/agent.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: vgpu-agent
  namespace: vgpu-system
  labels:
    app.kubernetes.io/name: vgpu
    app.kubernetes.io/component: agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: vgpu
      app.kubernetes.io/component: agent
  updateStrategy:
    # With a surge, the old agent's leaving would make the kubelet drop the new one.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vgpu
        app.kubernetes.io/component: agent
    spec:
      serviceAccountName: vgpu-agent
      priorityClassName: system-node-critical
      enableServiceLinks: false
      imagePullSecrets: []
      nodeSelector: {"vgpu.io/enabled":"true"}
      tolerations: [{"operator":"Exists"}]
      # NVML names processes by their host IDs, and the watchdog reads their cgroups.
      hostPID: true
      containers:
        - name: agent
          image: "vgpu-operator:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - agent
            - --http-port=8080
            - --host-root=/host
            - --state-dir=/var/lib/vgpu
            - --cdi=auto
            - --log-format=text
          env:
            - name: VGPU_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: http, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 10
          resources:
            requests:
              cpu: 20m
              memory: 128Mi
          securityContext:
            # To open the GPUs without NVIDIA's runtime, and to set the driver's memory limits.
            privileged: true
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
            - {name: state, mountPath: "/var/lib/vgpu"}
            # The driver's library, CDI specs, the runtime's settings and cgroups, also later ones.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            # The agent writes a CDI spec for each claim, and beside the GPU Operator one of GPUs.
            - {name: cdi, mountPath: /host/run/cdi}
      volumes:
        - name: device-plugins
          hostPath: {path: "/var/lib/kubelet/device-plugins", type: Directory}
        - name: pod-resources
          hostPath: {path: "/var/lib/kubelet/pod-resources", type: Directory}
        - name: plugins-registry
          hostPath: {path: "/var/lib/kubelet/plugins_registry", type: DirectoryOrCreate}
        - name: state
          hostPath: {path: "/var/lib/vgpu", type: DirectoryOrCreate}
        - name: host
          hostPath: {path: /}
        - name: cdi
          hostPath: {path: /run/cdi, type: DirectoryOrCreate}

---
# Source: vgpu/templates/preload.yaml
# The agent never waits for this. Until it has run, the node takes no part-GPU slices.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: vgpu-preload
  namespace: vgpu-system
  labels:
    app.kubernetes.io/name: vgpu
    app.kubernetes.io/component: preload
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: vgpu
      app.kubernetes.io/component: preload
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vgpu
        app.kubernetes.io/component: preload
    spec:
      serviceAccountName: vgpu-preload
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 1
      imagePullSecrets: []
      nodeSelector: {"vgpu.io/enabled":"true"}
      tolerations: [{"operator":"Exists"}]
      containers:
        - name: copy
          image: "projecthami/hami:v2.10.0"
          imagePullPolicy: IfNotPresent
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
            - {name: LIBRARY, value: "/k8s-vgpu/lib/nvidia/libvgpu.so.v2.10.0"}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          resources:
            requests: {cpu: 1m, memory: 8Mi}
          securityContext:
            runAsUser: 0
            # With a level of its own, as by default, a pod could not replace the last one's copy.
            seLinuxOptions: {level: s0}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: delivered, mountPath: /delivered}
      volumes:
        - name: delivered
          hostPath: {path: "/var/lib/vgpu/delivered", type: DirectoryOrCreate}

---
# Source: vgpu/templates/operator.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vgpu-operator
  namespace: vgpu-system
  labels:
    app.kubernetes.io/name: vgpu
    app.kubernetes.io/component: operator
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: vgpu
      app.kubernetes.io/component: operator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vgpu
        app.kubernetes.io/component: operator
        vgpu.io/webhook-port: "10250"
    spec:
      serviceAccountName: vgpu-operator
      priorityClassName: system-cluster-critical
      enableServiceLinks: false
      imagePullSecrets: []
      nodeSelector: {}
      tolerations: []
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: vgpu
              app.kubernetes.io/component: operator
      securityContext:
        # The user is the image's, or the one that the platform chooses.
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: "vgpu-operator:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - operator
            - --http-port=8080
            - --webhook-port=10250
            - --kube-qps=5000
            - --kube-burst=5000
            - --log-format=text
            - "--dialects={\"hamiDefaultCores\":0,\"hamiDefaultMemory\":0,\"hamiMemoryFactor\":1,\"removeForeignResources\":false,\"resourceAliases\":{},\"schedulers\":[\"hami-scheduler\",\"volcano\",\"koord-scheduler\",\"kai-scheduler\"],\"volcanoMemoryFactor\":1}"
          ports:
            - {name: http, containerPort: 8080}
            - {name: webhook, containerPort: 10250}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 10
          lifecycle:
            # Webhook calls still arrive until the Service has dropped this pod.
            preStop:
              sleep: {seconds: 2}
          resources:
            requests:
              cpu: 200m
              memory: 512Mi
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
# Source: vgpu/templates/webhook.yaml
# The operator fills in caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: vgpu-webhook
webhooks:
  # Adds our words to other projects' requests. The next webhook then admits the pod.
  - name: adopt.vgpu.io
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    sideEffects: None
    timeoutSeconds: 10
    clientConfig:
      service: {name: vgpu-webhook, namespace: vgpu-system, path: /adopt}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    namespaceSelector:
      matchExpressions:
        - {key: vgpu.io/adopt, operator: In, values: ["true"]}
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [vgpu-system]}
    objectSelector:
      matchExpressions:
        - {key: vgpu.io/adopt, operator: NotIn, values: ["false"]}
        # With this pod, the GPU Operator tries NVIDIA's plugin on a node that is still its own.
        - {key: app, operator: NotIn, values: [nvidia-device-plugin-validator]}
    matchConditions:
      # A later webhook can add a container in a dialect to a pod in our words.
      - name: speaks-a-dialect-or-ours
        expression: >-
          object.spec.?schedulerName.orValue('') in ["hami-scheduler","volcano","koord-scheduler","kai-scheduler"] ||
          (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
          [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(side,
          side.exists(name, name in [] ||
          name.matches('^(nvidia[.]com/|volcano[.]sh/vgpu-|(koordinator[.]sh|kubernetes[.]io)/gpu)')))) ||
          object.metadata.?annotations.orValue({}).exists(key,
          key.matches('^(gpu-memory($|[.])|gpu-fraction|(nvidia[.]com|kai[.]scheduler)/container[.]|hami[.]io/.*-policy$|nvidia[.]com/((no)?use-gpu|numa-bind|vgpu-mode))'))
          || (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
          c.?resources.?limits.orValue({}).exists(name,
          name.startsWith('vgpu.io/') && string(c.resources.limits[name]) != '0'))
  - name: pods.vgpu.io
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    sideEffects: None
    timeoutSeconds: 10
    clientConfig:
      service: {name: vgpu-webhook, namespace: vgpu-system, path: /pods}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [pods/ephemeralcontainers]
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [vgpu-system]}
    # The API server checks this itself, so our outage never touches other pods.
    matchConditions:
      - name: uses-vgpu
        expression: >-
          (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
          c.?resources.?limits.orValue({}).exists(name, name.startsWith('vgpu.io/')) ||
          c.?resources.?requests.orValue({}).exists(name, name.startsWith('vgpu.io/')))
          || ['vgpu.io/queue', 'vgpu.io/gang'].exists(key, key in object.metadata.?labels.orValue({}))
  # Only a pod's claims say whether it is ours. So any pod with one is let in when we do not answer.
  - name: pod-claims.vgpu.io
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    reinvocationPolicy: IfNeeded
    sideEffects: None
    timeoutSeconds: 5
    clientConfig:
      service: {name: vgpu-webhook, namespace: vgpu-system, path: /pod-claims}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [vgpu-system]}
    matchConditions:
      - name: has-claims
        expression: object.spec.?resourceClaims.orValue([]).size() > 0
  # Checks the amounts, and saves those in `capacity`, which the API server may drop.
  - name: claims.vgpu.io
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    sideEffects: None
    timeoutSeconds: 10
    clientConfig:
      service: {name: vgpu-webhook, namespace: vgpu-system, path: /claims}
    rules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [resourceclaims, resourceclaimtemplates]
    matchConditions:
      # An empty list comes as null, on which the next condition would fail.
      - name: has-requests
        expression: object.?spec.?spec.or(object.?spec).?devices.?requests.orValue(null) != null
      - name: asks-for-our-gpus
        expression: >-
          object.?spec.?spec.or(object.?spec).?devices.?requests.orValue([]).exists(r,
          r.?exactly.?deviceClassName.orValue('') == 'gpu.vgpu.io')
      - name: is-new-or-applied-again
        expression: oldObject == null || object.?spec != oldObject.?spec
  # Keeps two schedulers from giving one device to two claims.
  - name: devices.vgpu.io
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 1
    clientConfig:
      service: {name: vgpu-webhook, namespace: vgpu-system, path: /devices}
    rules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [resourceclaims/status]
    matchConditions:
      - name: allocates-another-drivers-device
        expression: >-
          oldObject.?status.?allocation.orValue(null) == null &&
          object.?status.?allocation.?devices.?results.orValue(null) != null &&
          object.status.allocation.devices.results.exists(r, r.driver != 'gpu.vgpu.io')
  # These hide the GPUs from a pod that asks for none, and let it in when we do not answer.
  # A selector has no "or", so there are two. No namespace matches both.
  - name: queued.no-gpu.vgpu.io
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    reinvocationPolicy: IfNeeded
    sideEffects: None
    timeoutSeconds: 1
    clientConfig:
      service: {name: vgpu-webhook, namespace: vgpu-system, path: /no-gpu}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
    matchConditions:
      - name: no-slices-that-were-admitted
        expression: >-
          !(object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
          c.?resources.?limits.orValue({}).exists(name, name.startsWith('vgpu.io/')) ||
          c.?resources.?requests.orValue({}).exists(name, name.startsWith('vgpu.io/')))
          || (oldObject == null && object.spec.?schedulerName.orValue('') == 'default-scheduler' &&
          (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
          c.?resources.?limits.orValue({}).exists(name,
          name.startsWith('vgpu.io/') && string(c.resources.limits[name]) != '0')))
      - name: no-claims
        expression: object.spec.?resourceClaims.orValue([]).size() == 0
      - name: no-gpus-of-another-plugin
        expression: >-
          !(object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
          c.?resources.?limits.orValue({}).exists(name, string(c.resources.limits[name]) != '0' &&
          name != 'nvidia.com/gpu.sliced' &&
          (name in [] ||
          name.matches('^nvidia[.]com/|(?i:gpu|cuda)'))))
          || (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
          c.?resources.?limits.orValue({}).exists(name,
          name.startsWith('vgpu.io/') && string(c.resources.limits[name]) != '0'))
      # KAI's request is an annotation, which means something only to its scheduler.
      - name: no-gpus-of-another-scheduler
        expression: >-
          object.spec.?schedulerName.orValue('') in ['', 'default-scheduler', 'vgpu'] ||
          !['gpu-memory', 'gpu-fraction'].exists(key, key in object.metadata.?annotations.orValue({}))
      - name: not-all-privileged
        expression: >-
          (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([]) +
          object.spec.?ephemeralContainers.orValue([])).exists(c,
          !c.?securityContext.?privileged.orValue(false))
    namespaceSelector:
      matchExpressions:
        - {key: vgpu.io/queue, operator: Exists}
        - {key: vgpu.io/adopt, operator: NotIn, values: ["true"]}
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [vgpu-system]}
  - name: adopted.no-gpu.vgpu.io
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    reinvocationPolicy: IfNeeded
    sideEffects: None
    timeoutSeconds: 1
    clientConfig:
      service: {name: vgpu-webhook, namespace: vgpu-system, path: /adopted-no-gpu}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
    matchConditions:
      - name: no-slices-that-were-admitted
        expression: >-
          !(object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
          c.?resources.?limits.orValue({}).exists(name, name.startsWith('vgpu.io/')) ||
          c.?resources.?requests.orValue({}).exists(name, name.startsWith('vgpu.io/')))
          || (oldObject == null && object.spec.?schedulerName.orValue('') == 'default-scheduler' &&
          (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
          c.?resources.?limits.orValue({}).exists(name,
          name.startsWith('vgpu.io/') && string(c.resources.limits[name]) != '0')))
      - name: no-claims
        expression: object.spec.?resourceClaims.orValue([]).size() == 0
      - name: no-gpus-of-another-plugin
        expression: >-
          !(object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
          c.?resources.?limits.orValue({}).exists(name, string(c.resources.limits[name]) != '0' &&
          name != 'nvidia.com/gpu.sliced' &&
          (name in [] ||
          name.matches('^nvidia[.]com/|(?i:gpu|cuda)'))))
          || (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
          c.?resources.?limits.orValue({}).exists(name,
          name.startsWith('vgpu.io/') && string(c.resources.limits[name]) != '0'))
          || (oldObject == null && object.spec.?schedulerName.orValue('') in ['default-scheduler', 'vgpu'] &&
          object.metadata.?labels[?'vgpu.io/adopt'].orValue('') != 'false' &&
          object.metadata.?labels[?'app'].orValue('') != 'nvidia-device-plugin-validator' &&
          !('kubernetes.io/config.mirror' in object.metadata.?annotations.orValue({})) &&
          (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
          c.?resources.?limits.orValue({}).exists(name, string(c.resources.limits[name]) != '0' &&
          (name in [] ||
          name.matches('^(nvidia[.]com/(gpu|mig-)|volcano[.]sh/vgpu-|(koordinator[.]sh|kubernetes[.]io)/gpu)')))))
      # KAI's request is an annotation, which means something only to its scheduler.
      - name: no-gpus-of-another-scheduler
        expression: >-
          object.spec.?schedulerName.orValue('') in ['', 'default-scheduler', 'vgpu'] ||
          !['gpu-memory', 'gpu-fraction'].exists(key, key in object.metadata.?annotations.orValue({}))
      - name: not-all-privileged
        expression: >-
          (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([]) +
          object.spec.?ephemeralContainers.orValue([])).exists(c,
          !c.?securityContext.?privileged.orValue(false))
    namespaceSelector:
      matchExpressions:
        - {key: vgpu.io/adopt, operator: In, values: ["true"]}
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [vgpu-system]}
  # Puts back what we rewrote, when a manifest is applied again. It gets only updates that the API
  # server would refuse without it, so no other waits for us.
  - name: reapply.vgpu.io
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 5
    clientConfig:
      service: {name: vgpu-webhook, namespace: vgpu-system, path: /reapply}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
    matchConditions:
      - name: undoes-a-rewrite
        expression: >-
          object.spec != oldObject.spec && (
          object.spec.?schedulerName != oldObject.spec.?schedulerName ||
          object.spec.?nodeName != oldObject.spec.?nodeName ||
          (has(object.spec.nodeName) && object.spec.?affinity != oldObject.spec.?affinity) ||
          oldObject.spec.?tolerations.orValue([]).exists(t, t.?effect.orValue('') == 'NoSchedule' &&
          !(t in object.spec.?tolerations.orValue([]))) ||
          ['containers', 'initContainers'].exists(kind,
          object.spec[?kind].orValue([]).map(c, [c.?resources, c.?env]) !=
          oldObject.spec[?kind].orValue([]).map(c, [c.?resources, c.?env])))
  # Refuses another scheduler's Binding while it is our turn on a contested node. Without rules it is
  # never called. The operator adds those, for the nodes in question, and removes them.
  - name: bar.vgpu.io
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 3
    clientConfig:
      service: {name: vgpu-webhook, namespace: vgpu-system, path: /bar}

---
# Source: vgpu/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vgpu-pods
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/status]
  variables:
    - name: bound
      expression: oldObject != null && oldObject.spec.?nodeName.orValue('') != ''
    - name: byOperator
      expression: >-
        oldObject != null &&
        request.userInfo.username == 'system:serviceaccount:vgpu-system:vgpu-operator'
    # One that runs outside the cluster counts too.
    - name: byAnyOperator
      expression: >-
        request.?subResource.orValue('') == 'status' && (request.userInfo.username == 'system:serviceaccount:vgpu-system:vgpu-operator' || authorizer.group('vgpu.io').resource('vgpunodes').subresource('status').check('patch').allowed())
    - name: resizes
      expression: >-
        oldObject != null && object.metadata.?annotations[?'vgpu.io/resize-record'] !=
        oldObject.metadata.?annotations[?'vgpu.io/resize-record']
  validations:
    - expression: >-
        oldObject != null || object.spec.?nodeName.orValue('') == '' ||
        !(object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
        c.?resources.?limits.orValue({}).exists(name,
        name.startsWith('vgpu.io/') && string(c.resources.limits[name]) != '0'))
      message: >-
        spec.nodeName bypasses the scheduler, so the pod would get no slice; use a nodeSelector
        on kubernetes.io/hostname
    # The API server does not call us for a pod that had no GPUs when it was our turn.
    - expression: >-
        oldObject != null || object.spec.?schedulerName.orValue('') != 'default-scheduler' ||
        !(object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
        c.?resources.?limits.orValue({}).exists(name,
        name.startsWith('vgpu.io/') && string(c.resources.limits[name]) != '0'))
      message: >-
        kube-scheduler cannot place slices, and vgpu's webhook did not see this pod's, as when a
        later webhook adds them; give the pod the label vgpu.io/queue, or schedulerName vgpu and a
        limit of vgpu.io/gpu
    - expression: >-
        oldObject == null || object.metadata.?annotations[?'vgpu.io/slices'] ==
        oldObject.metadata.?annotations[?'vgpu.io/slices'] ||
        (variables.bound && variables.resizes && variables.byAnyOperator)
      message: annotation vgpu.io/slices is the operator's; for more or less memory, use vgpu resize
    - expression: "!variables.resizes || (variables.bound && variables.byAnyOperator)"
      message: annotation vgpu.io/resize-record is the operator's; use vgpu resize
    - expression: >-
        oldObject == null || object.metadata.?annotations[?'vgpu.io/asked'] ==
        oldObject.metadata.?annotations[?'vgpu.io/asked']
      message: annotation vgpu.io/asked is the webhook's; to ask for something else, recreate the pod
    - expression: >-
        oldObject == null || object.metadata.?annotations == oldObject.metadata.?annotations ||
        [object, oldObject].all(pod, pod.metadata.?annotations.orValue({}).all(key,
        !key.contains('.env.vgpu.io/') ||
        object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key]))
      message: >-
        an annotation under env.vgpu.io is the operator's; for another slice, recreate the pod
    - expression: >-
        oldObject == null || object.metadata.?annotations[?'vgpu.io/hold'] ==
        oldObject.metadata.?annotations[?'vgpu.io/hold'] || variables.byAnyOperator
      message: annotation vgpu.io/hold is the operator's
    - expression: >-
        !variables.bound || (['vgpu.io/queue', 'vgpu.io/gang'].all(key,
        object.metadata.?labels[?key] == oldObject.metadata.?labels[?key]) &&
        object.metadata.?annotations[?'vgpu.io/gang-min'] ==
        oldObject.metadata.?annotations[?'vgpu.io/gang-min'])
      message: the queue and gang of a bound pod cannot change; recreate the pod
    - expression: >-
        !variables.bound || object.metadata.?annotations[?'vgpu.io/preload'] ==
        oldObject.metadata.?annotations[?'vgpu.io/preload']
      message: annotation vgpu.io/preload of a bound pod cannot change; recreate the pod
    - expression: >-
        !variables.byOperator || object.metadata.?annotations == oldObject.metadata.?annotations ||
        [object, oldObject].all(pod, pod.metadata.?annotations.orValue({}).all(key,
        key.startsWith('vgpu.io/') ||
        object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key]))
      message: the operator may change only annotations under vgpu.io
    - expression: >-
        !variables.byOperator || object.metadata.?labels == oldObject.metadata.?labels ||
        [object, oldObject].all(pod, pod.metadata.?labels.orValue({}).all(key,
        key == 'vgpu.io/untracked' ||
        object.metadata.?labels[?key] == oldObject.metadata.?labels[?key] ||
        (key == 'batch.kubernetes.io/controller-uid' && has(oldObject.metadata.deletionTimestamp) &&
        !object.metadata.?labels[?key].hasValue())))
      message: >-
        the operator may change only the label vgpu.io/untracked, and take a terminating pod out
        of its Job
    - expression: >-
        !variables.byOperator || object.metadata.?finalizers == oldObject.metadata.?finalizers ||
        (oldObject.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'Job') &&
        object.metadata.?finalizers.orValue([]).filter(f, f != 'batch.kubernetes.io/job-tracking') ==
        oldObject.metadata.?finalizers.orValue([]).filter(f, f != 'batch.kubernetes.io/job-tracking'))
      message: the operator may change only the finalizer by which a Job tracks its pod
---
# Source: vgpu/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vgpu-bindings
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods/binding, bindings]
  validations:
    - expression: >-
        !object.metadata.?annotations.orValue({}).exists(key,
        key in ['vgpu.io/slices', 'vgpu.io/resize-record'] || key.contains('.env.vgpu.io/')) ||
        (request.userInfo.username == 'system:serviceaccount:vgpu-system:vgpu-operator' || authorizer.group('vgpu.io').resource('vgpunodes').subresource('status').check('patch').allowed())
      message: >-
        only the operator assigns slices; remove the annotation vgpu.io/slices, and those under
        env.vgpu.io
---
# Source: vgpu/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vgpu-agents
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: ["", vgpu.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [nodes/status, vgpunodes, vgpunodes/status, vgpuactivities]
  matchConditions:
    - name: by-an-agent
      expression: >-
        request.userInfo.username == 'system:serviceaccount:vgpu-system:vgpu-agent'
  validations:
    - expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) ==
        [object.metadata.name]
      message: an agent may write only its own Node and VGPUNode, and its own VGPUActivity
    - expression: >-
        oldObject == null || (object.?spec == oldObject.?spec &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?annotations == oldObject.metadata.?annotations)
      message: an agent may not change a spec, labels or annotations
    - expression: >-
        request.resource.resource != 'nodes' || ['capacity', 'allocatable'].all(side,
        [object, oldObject].all(node, node.?status[?side].orValue({}).all(name,
        name.startsWith('vgpu.io/') || name == 'nvidia.com/gpu.sliced' ||
        object.?status[?side][?name] == oldObject.?status[?side][?name] ||
        (name.contains('/') && !object.?status[?side][?name].hasValue() &&
        string(oldObject.status[side][name]) == '0'))))
      message: an agent may change only its own resources, and remove another plugin's at zero
---
# Source: vgpu/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vgpu-quota-order
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: ["", batch, apps]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [resourcequotas/status, jobs/status, replicasets/status, statefulsets/status]
  matchConditions:
    - name: by-the-operator
      expression: >-
        request.userInfo.username == 'system:serviceaccount:vgpu-system:vgpu-operator'
  validations:
    - expression: >-
        object.?status == oldObject.?status &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        [object, oldObject].all(each, each.metadata.?annotations.orValue({}).all(key,
        key in ['vgpu.io/quota-order', 'vgpu.io/woken'] ||
        object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key]))
      message: the operator may change only the annotations vgpu.io/quota-order and vgpu.io/woken
---
# Source: vgpu/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vgpu-claims
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [resourceclaims, resourceclaims/status]
  variables:
    - name: hasOurGpus
      expression: >-
        object.?status.?allocation.?devices.?results.orValue([]).exists(r, r.driver == 'gpu.vgpu.io')
    - name: finalizer
      expression: "'resource.kubernetes.io/delete-protection'"
  validations:
    - expression: >-
        !variables.hasOurGpus || (oldObject.?status.?allocation.hasValue() &&
        object.status.?reservedFor.orValue([]).all(pod,
        pod in oldObject.status.?reservedFor.orValue([]))) || (request.userInfo.username == 'system:serviceaccount:vgpu-system:vgpu-operator' || authorizer.group('vgpu.io').resource('vgpunodes').subresource('status').check('patch').allowed())
      message: only the operator hands out gpu.vgpu.io; give the pod the schedulerName vgpu
    - expression: >-
        !variables.hasOurGpus || variables.finalizer in object.metadata.?finalizers.orValue([]) ||
        !(variables.finalizer in oldObject.metadata.?finalizers.orValue([])) ||
        (request.userInfo.username == 'system:serviceaccount:vgpu-system:vgpu-operator' || authorizer.group('vgpu.io').resource('vgpunodes').subresource('status').check('patch').allowed())
      message: the claim still has its GPUs; delete its pods, and Kubernetes removes the finalizer
    - expression: >-
        request.userInfo.username != 'system:serviceaccount:vgpu-system:vgpu-operator' ||
        (object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?finalizers.orValue([]).filter(f, f != variables.finalizer) ==
        oldObject.metadata.?finalizers.orValue([]).filter(f, f != variables.finalizer) &&
        [object, oldObject].all(claim, claim.metadata.?annotations.orValue({}).all(key,
        key == 'vgpu.io/takeover' ||
        object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])))
      message: the operator may change only a claim's status, its finalizer and vgpu.io/takeover
---
# Source: vgpu/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vgpu-pods
spec:
  policyName: vgpu-pods
  validationActions: [Deny]
---
# Source: vgpu/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vgpu-bindings
spec:
  policyName: vgpu-bindings
  validationActions: [Deny]
---
# Source: vgpu/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vgpu-agents
spec:
  policyName: vgpu-agents
  validationActions: [Deny]
---
# Source: vgpu/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vgpu-quota-order
spec:
  policyName: vgpu-quota-order
  validationActions: [Deny]
---
# Source: vgpu/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vgpu-claims
spec:
  policyName: vgpu-claims
  validationActions: [Deny]
