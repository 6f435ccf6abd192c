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

operator:
  replicas: 2
  kubeQPS: 5000
  kubeBurst: 5000
  # Other schedulerNames to answer to, such as volcano. Those schedulers must not be running.
  schedulerAliases: []
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 200m, memory: 256Mi}

agent:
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
