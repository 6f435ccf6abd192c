# A pod as it is written for HAMi. It runs in a namespace with the label vgpu.io/adopt=true.
apiVersion: v1
kind: Pod
metadata:
  name: hami
spec:
  containers:
    - name: cuda
      image: nvidia/cuda:12.4.1-base-ubuntu22.04
      command: [sleep, infinity]
      resources:
        limits:
          nvidia.com/gpu: 1
          nvidia.com/gpumem: 3000
          nvidia.com/gpucores: 30
