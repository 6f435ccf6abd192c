# Built from the Dockerfile. Set this to where you pushed it.
image: vgpu-operator:0.1.0
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Also renders the release's Namespace, as the plain YAML file needs.
createNamespace: false

logFormat: text  # or json

# Where NVIDIA's runtime is not the default and there is no CDI spec, its RuntimeClass.
# The webhook gives it to slice pods that name none.
runtimeClassName: ""

# Marks slice pods so that NVIDIA's GPU Operator evicts them before it upgrades their node's driver.
gpuOperator: false

# Keys of NoSchedule taints on the GPU nodes. The webhook has slice pods tolerate them.
tolerate: []

# Where pods that are written for HAMi, Volcano, Koordinator, KAI or NVIDIA's plugin become ours.
#   labelled:   in namespaces labelled vgpu.io/adopt=true
#   everywhere: in all but kube-system and those labelled vgpu.io/adopt=false
#   never
adopt: labelled

# What your old stack was set to. `vgpu check --dialects` takes the same keys.
dialects:
  # Your names for its resources, and their usual ones: {nvidia.com/vgpu: nvidia.com/gpu}
  resourceAliases: {}
  # An adopted pod that names one of these is given to us. Pods of other schedulers are left alone.
  schedulers: [hami-scheduler, volcano, koord-scheduler, kai-scheduler]
  # Volcano's gpuMemoryFactor: the MiB in one unit of volcano.sh/vgpu-memory.
  volcanoMemoryFactor: 1
  # HAMi's memoryFactor, defaultMemory (in MiB) and defaultCores.
  hamiMemoryFactor: 1
  hamiDefaultMemory: 0
  hamiDefaultCores: 0
  # An adopted pod keeps its old resources beside ours. Beside a node autoscaler, set this to remove
  # them: it finds no place for a pod with resources that our nodes lack. See docs/autoscalers.md.
  removeForeignResources: false

# Steers a node autoscaler, once it has a template. See docs/autoscalers.md.
autoscaling:
  autoscaler: cluster-autoscaler  # or karpenter
  # The kinds of GPU node that it can add. `vgpu node-template --for chart` prints one.
  nodeTemplates: []

# Who gets the ClusterRole vgpu-viewer, which reads queues, reservations and use. Those name no pods.
# As in a binding's subjects: [{kind: Group, name: ml-teams}]
viewers: []

operator:
  replicas: 2
  # The control plane of a private GKE cluster reaches only ports 443 and 10250.
  webhookPort: 10250
  kubeQPS: 5000
  kubeBurst: 5000
  # Other schedulerNames to answer to, such as volcano. Those schedulers must not be running.
  schedulerAliases: []
  nodeSelector: {}
  tolerations: []
  # For up to 5,000 nodes with 50,000 pods. docs/install.md says what a larger cluster needs.
  resources:
    requests: {cpu: 200m, memory: 512Mi}

agent:
  # The label of the nodes that are ours. Reusing your old plugin's key, as in gpu=vgpu beside
  # HAMi's gpu=on, lets one change of that label hand a node over.
  nodeLabel: vgpu.io/enabled=true
  # More labels that those nodes must have.
  nodeSelector: {}
  # The kubelet's --root-dir. Its device-plugin folder does not move with that flag.
  kubeletDir: /var/lib/kubelet
  devicePluginsDir: /var/lib/kubelet/device-plugins
  stateDir: /var/lib/vgpu
  # Empty looks in the GPU Operator's place, GKE's and the host's, in that order.
  driverRoot: ""
  cdi: auto  # or always, or never
  # Such as 2xA100-80GB, to try the product on nodes without GPUs.
  simulate: ""
  extraArgs: []
  tolerations:
    - operator: Exists
  resources:
    requests: {cpu: 20m, memory: 128Mi}

# Copies HAMi-core's library from HAMi's own image onto each node.
preload:
  enabled: true
  image: projecthami/hami:v2.10.0
  library: /k8s-vgpu/lib/nvidia/libvgpu.so.v2.10.0

monitoring:
  # /metrics names every tenant's pods, so NetworkPolicies close it to all but the release's
  # namespace and those below. Every pod there can read it, so name none that a tenant can use.
  networkPolicy: true
  allowNamespaces:
    - monitoring
    - prometheus
    - kube-prometheus-stack
    - kube-system
    - cattle-monitoring-system
    - gke-gmp-system
    - gmp-system
    - openshift-monitoring
    - openshift-user-workload-monitoring
  # For a Prometheus on the host's network or outside the cluster: [10.0.0.7/32]
  allowCIDRs: []
  # These three need the Prometheus Operator's CRDs.
  serviceMonitor: false
  rules: false
  # Record the series that HAMi's dashboard queries.
  hamiSeries: false
  # A ConfigMap that Grafana's sidecar picks up.
  dashboard: false
  # For the ServiceMonitor and the rules, as your Prometheus selects them: {release: prometheus}
  labels: {}
