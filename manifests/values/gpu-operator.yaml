# Beside NVIDIA's GPU Operator, which keeps the driver and the container toolkit.
gpuOperator: true
agent:
  # The label that switches its device plugin off on a node also switches our agent on.
  nodeLabel: nvidia.com/gpu.deploy.device-plugin=false
  # It changes this label to stop the agent during a driver upgrade. Before 26.7 the label does
  # not exist; use nvidia.com/gpu.deploy.operator-validator there.
  nodeSelector:
    nvidia.com/gpu.deploy.client: "true"
