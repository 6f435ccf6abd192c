"""`vgpu check --convert-queues`: other projects' queues as VGPUQueues."""
