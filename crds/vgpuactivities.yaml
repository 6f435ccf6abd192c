apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: vgpuactivities.vgpu.io
spec:
  group: vgpu.io
  scope: Cluster
  names:
    kind: VGPUActivity
    plural: vgpuactivities
    singular: vgpuactivity
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Measured, type: date, jsonPath: .status.measuredAt}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          description: >-
            What the pods of one node do with their slices. The node's agent writes it, under the
            node's name, and `vgpu top` shows it. It names no pod, container or namespace.
          properties:
            status:
              type: object
              description: The agent's latest report. A figure that is absent could not be measured.
              properties:
                measuredAt:
                  type: string
                  format: date-time
                  description: When it was measured, on the API server's clock. It counts for 45 s.
                gpuMemoryMiB:
                  type: object
                  description: By UUID, the memory of which a slice is a share.
                  x-kubernetes-map-type: atomic
                  maxProperties: 64
                  additionalProperties: {type: integer, minimum: 0}
                migShares:
                  type: object
                  description: By UUID, each MIG instance's share of its GPU.
                  x-kubernetes-map-type: atomic
                  maxProperties: 64
                  additionalProperties: {type: number, minimum: 0, maximum: 1}
                pods:
                  type: array
                  description: The pods with slices that have started. It holds 1,024 slices at most.
                  maxItems: 1024
                  items:
                    type: object
                    required: [uid]
                    properties:
                      uid: {type: string, maxLength: 128, description: The pod's UID.}
                      idleSeconds:
                        type: integer
                        minimum: 0
                        description: For how long its GPUs have been seen to do no work for it.
                      watchedSeconds:
                        type: integer
                        minimum: 0
                        description: For how long it has been measured without a gap.
                      slices:
                        type: array
                        description: One entry for each GPU of each container that runs.
                        maxItems: 1024
                        items:
                          type: object
                          required: [container, gpu]
                          properties:
                            container:
                              type: integer
                              minimum: 0
                              description: The container's place in the pod, from 0, with init containers first.
                            gpu: {type: string, maxLength: 128, description: The GPU's UUID.}
                            memoryMiB: {type: integer, minimum: 0, description: The memory in use.}
                            peakMemoryMiB: {type: integer, minimum: 0, description: The most that any poll has found.}
                            cores: {type: integer, minimum: 0, description: The percent of the GPU's compute in use.}
                            peakCores: {type: integer, minimum: 0, description: The most that any poll has found.}
                            sharers: {type: integer, minimum: 1, description: "The containers that have this slice through one claim, where there are several."}
