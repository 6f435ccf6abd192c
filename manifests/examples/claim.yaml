# A slice through Dynamic Resource Allocation, on Kubernetes 1.34 or later.
# Each pod gets a claim of its own from the template, and survives a reboot of its node.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: small-slice
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.vgpu.io}
      config:
        - opaque:
            driver: gpu.vgpu.io
            parameters: {apiVersion: vgpu.io/v1alpha1, kind: Slice, memory: 8Gi, cores: 30}
---
apiVersion: v1
kind: Pod
metadata:
  name: claim
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: small-slice}
  containers:
    - name: cuda
      image: nvidia/cuda:12.4.1-base-ubuntu22.04
      command: [sleep, infinity]
      resources:
        claims: [{name: gpu}]
