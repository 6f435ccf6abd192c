apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: vgpuprofiles.vgpu.io
spec:
  group: vgpu.io
  scope: Cluster
  names:
    kind: VGPUProfile
    plural: vgpuprofiles
    singular: vgpuprofile
    shortNames: [vgp]
    categories: [vgpu]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Nodes, type: string, jsonPath: .spec.nodeSelector.matchLabels}
        - {name: Priority, type: integer, jsonPath: .spec.priority}
        - {name: Pool, type: string, jsonPath: .spec.pool}
        - {name: Slots, type: integer, jsonPath: .spec.slotsPerGPU}
        - {name: Reserved, type: integer, jsonPath: .spec.reservedMemoryMiB}
        - {name: Scaling, type: number, jsonPath: .spec.memoryScaling}
        - {name: Watchdog, type: string, jsonPath: .spec.watchdog}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          description: >-
            Options for the agents of the nodes that it selects. Changes apply at once, and never
            take away what is already booked.
          required: [spec]
          properties:
            spec:
              type: object
              description: >-
                Where several profiles select a node, each option comes from the one with the
                highest priority that sets it, and among equals from the last by name.
              x-kubernetes-validations:
                - rule: >-
                    !has(self.memoryMiB) || !has(self.reservedMemoryMiB)
                    || self.reservedMemoryMiB < self.memoryMiB
                  message: reservedMemoryMiB leaves nothing of memoryMiB; lower it
              properties:
                nodeSelector:
                  type: object
                  description: A label selector. Left out, it selects every node.
                  properties:
                    matchLabels:
                      type: object
                      description: Labels that a node must have.
                      maxProperties: 64
                      additionalProperties: {type: string}
                    matchExpressions:
                      type: array
                      description: Requirements that a node's labels must all meet.
                      maxItems: 64
                      items:
                        type: object
                        required: [key, operator]
                        x-kubernetes-validations:
                          - rule: >-
                              (self.operator in ['In', 'NotIn'])
                              == (has(self.values) && size(self.values) > 0)
                            message: In and NotIn need values, and the other operators take none
                        properties:
                          key: {type: string, description: The label's key.}
                          operator:
                            type: string
                            description: How the label relates to the values.
                            enum: [In, NotIn, Exists, DoesNotExist]
                          values:
                            type: array
                            description: For In and NotIn.
                            items: {type: string}
                priority:
                  type: integer
                  description: Decides between profiles that set the same option. Default 0.
                slotsPerGPU:
                  type: integer
                  description: The most containers that can share one GPU. Default 20.
                  minimum: 1
                  maximum: 100
                reservedMemoryMiB:
                  type: integer
                  description: Memory of each GPU that is never booked. Default 0.
                  minimum: 0
                  maximum: 1048576
                memoryScaling:
                  type: number
                  description: >-
                    Books this many times each GPU's memory, for workloads that seldom use all of
                    their slice. No single slice exceeds the physical GPU. Default 1.
                  minimum: 1
                  maximum: 10
                excludedGPUs:
                  type: array
                  description: GPUs that are not offered, by UUID or by index.
                  maxItems: 1024
                  items: {x-kubernetes-int-or-string: true}
                memoryMiB:
                  type: integer
                  description: The memory of a GPU for which NVML reports none, such as a GB10.
                  minimum: 1
                  maximum: 1048576
                cost:
                  type: number
                  description: What one of these GPUs counts as in a VGPUQueue. Default 1.
                  minimum: 0
                  exclusiveMinimum: true
                  maximum: 1000
                pool:
                  type: string
                  description: >-
                    The kind of these GPUs, such as h100, for a VGPUQueue's pools and the annotation
                    vgpu.io/pool. Default none.
                  maxLength: 63
                  pattern: ^([a-z0-9]([-a-z0-9_.]*[a-z0-9])?)?$
                migStrategy:
                  type: string
                  description: >-
                    With single, a request for a whole GPU may get a MIG instance, and a
                    reservation counts each as a GPU. Default mixed.
                  enum: [mixed, single]
                driverLimits:
                  type: boolean
                  description: >-
                    Has the driver cap each container's memory. Needs driver 615 and cgroup v2.
                    Default false.
                watchdog:
                  type: string
                  description: What happens to a slice pod that stays outside its slice. Default evict.
                  enum: [evict, report]
                evictAfterSeconds:
                  type: integer
                  description: How long a pod may stay outside its slice. Default 60.
                  minimum: 1
