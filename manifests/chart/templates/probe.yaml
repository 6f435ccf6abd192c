# A pod takes its preemptionPolicy from its class, and cannot set another.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: vgpu-probe
description: For the pod of `vgpu doctor --probe`, which evicts nobody and makes way for others.
# Below -10, the Cluster Autoscaler adds no node for a pod.
value: -100
preemptionPolicy: Never
