apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: vgpunodes.vgpu.io
spec:
  group: vgpu.io
  scope: Cluster
  names:
    kind: VGPUNode
    plural: vgpunodes
    singular: vgpunode
    shortNames: [vgn]
    categories: [vgpu]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: .status.usage.ready, description: Whether slices can be placed here.}
        - {name: Model, type: string, jsonPath: .status.usage.model}
        - {name: GPUs, type: string, jsonPath: .status.usage.gpus, description: Healthy GPUs out of all.}
        - {name: Memory, type: string, jsonPath: .status.usage.memory, description: GPU memory booked out of the total.}
        - {name: Cores, type: string, jsonPath: .status.usage.cores, description: "Compute booked out of the total, at 100 a GPU."}
        - {name: Largest, type: string, jsonPath: .status.usage.largest, description: The largest slice that still fits.}
        - {name: Pods, type: integer, jsonPath: .status.usage.pods}
        - {name: Enforcement, type: string, jsonPath: .status.enforcement}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        # These are often empty, so they come last and shift no column for a script.
        - {name: Pool, type: string, jsonPath: .status.pool}
        - {name: Cordoned, type: string, jsonPath: .status.usage.cordoned, description: The indexes of cordoned GPUs.}
        - {name: Reason, type: string, priority: 1, jsonPath: .status.usage.reason}
      schema:
        openAPIV3Schema:
          type: object
          description: >-
            The GPUs of one node, and how much of them is booked. The node's agent creates it,
            with the node's name.
          properties:
            spec:
              type: object
              description: The administrator's settings.
              default: {}
              properties:
                cordonedGPUs:
                  type: array
                  description: UUIDs, or quoted indexes, of GPUs that take no new slices. Running pods stay. `vgpu cordon` sets this.
                  maxItems: 64
                  x-kubernetes-list-type: set
                  items: {type: string, minLength: 1, maxLength: 128}
                clearedFaults:
                  type: array
                  description: Values of status.gpus[].fault to forget. `vgpu clear-fault` sets this.
                  maxItems: 64
                  items: {type: string, maxLength: 64}
            status:
              type: object
              description: What the agent found, and what the operator booked.
              properties:
                enforcement:
                  type: string
                  description: How this node holds a container to its slice. Written by the agent.
                  enum: [driver, preload, watchdog]
                simulated:
                  type: boolean
                  description: Whether the agent was started with --simulate.
                driverVersion:
                  type: string
                  description: The version of the NVIDIA driver.
                bootID:
                  type: string
                  description: The Node's boot ID as its agent last saw it. No slices go here while the Node has another.
                pool:
                  type: string
                  description: The pool that a VGPUProfile puts these GPUs in. Written by the agent.
                  maxLength: 63
                claims:
                  type: boolean
                  description: Whether this node can serve ResourceClaims for its GPUs. Written by the agent.
                claimsReason:
                  type: string
                  description: Why it cannot, and the cure.
                conditions:
                  type: array
                  description: What is wrong on this node. Only problems are listed.
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string, description: "The kind of problem, such as NVMLUnavailable or AgentUnavailable."}
                      status: {type: string, description: Always True.}
                      reason: {type: string, description: "The cause, in one word."}
                      message: {type: string, description: The cause and the cure.}
                violations:
                  type: array
                  description: Slice pods that have stayed outside their slices. The operator evicts them.
                  maxItems: 1000
                  items:
                    type: object
                    required: [uid, message, seconds]
                    properties:
                      uid: {type: string, description: The pod's UID.}
                      message: {type: string, description: What the watchdog measured.}
                      seconds: {type: integer, description: For how long.}
                strandedPods:
                  type: array
                  description: Slice pods that have a controller, and whose GPU is gone. The operator evicts them.
                  maxItems: 1000
                  items:
                    type: object
                    required: [uid, message, seconds]
                    properties:
                      uid: {type: string, description: The pod's UID.}
                      message: {type: string, description: Which GPU is gone.}
                      seconds: {type: integer, description: For how long.}
                resizes:
                  type: array
                  description: How far the agent has come with each resized pod. Absent where it cannot resize.
                  maxItems: 1000
                  items:
                    type: object
                    required: [uid, revision]
                    properties:
                      uid: {type: string, description: The pod's UID.}
                      revision: {type: integer, description: That of the pod's vgpu.io/resize-record.}
                      done: {type: boolean, description: "Whether its sizes are in force, so that a shrink may free room."}
                      obstacle: {type: string, description: What it waits for.}
                load:
                  type: object
                  description: Measured load, by which new slices avoid busy GPUs.
                  properties:
                    serial: {type: integer, description: Changes with each sample.}
                    percent:
                      type: object
                      description: By UUID, the larger of compute and memory in use.
                      x-kubernetes-map-type: atomic
                      maxProperties: 64
                      additionalProperties: {type: integer, minimum: 0, maximum: 100}
                gpus:
                  type: array
                  description: The node's GPUs and MIG instances. Written by the agent.
                  maxItems: 64
                  items:
                    type: object
                    required: [uuid, memoryMiB, healthy]
                    x-kubernetes-validations:
                      - rule: "!self.uuid.contains(',')"
                        message: a UUID cannot hold a comma, because UUIDs travel in comma lists
                    properties:
                      uuid: {type: string, minLength: 1, maxLength: 128, description: NVML's UUID of the GPU.}
                      index: {type: integer, minimum: 0, description: The GPU's number in nvidia-smi.}
                      model: {type: string, maxLength: 128, description: NVML's name for the GPU.}
                      memoryMiB:
                        type: integer
                        minimum: 0
                        maximum: 16777216
                        description: The memory that can be booked.
                      maxSliceMiB:
                        type: integer
                        minimum: 0
                        maximum: 16777216
                        description: The largest single slice, where memory is scaled. 0 means memoryMiB.
                      foreignMiB:
                        type: integer
                        minimum: 0
                        maximum: 16777216
                        description: Memory held outside any slice, already taken off memoryMiB.
                      slots:
                        type: integer
                        minimum: 0
                        maximum: 1000
                        default: 20
                        description: The most containers that can share the GPU.
                      cost:
                        type: number
                        minimum: 0
                        exclusiveMinimum: true
                        maximum: 1000
                        description: What the whole GPU counts as in a queue. Default 1.
                      healthy: {type: boolean, description: An unhealthy GPU takes no new slices.}
                      reason: {type: string, description: Why the GPU is unhealthy.}
                      cdi:
                        type: boolean
                        description: Whether containers get it as a CDI device, and not through NVIDIA_VISIBLE_DEVICES.
                      pcieRoot: {type: string, maxLength: 64, description: "Its PCIe root, such as pci0000:00, as DRA drivers name it."}
                      fault: {type: string, description: "Names the fault, for spec.clearedFaults."}
                      mig:
                        type: object
                        description: Set on a MIG instance. Its index and its model are its GPU's.
                        properties:
                          profile: {type: string, maxLength: 64, description: Such as 1g.10gb.}
                          parent: {type: string, maxLength: 128, description: The UUID of its GPU.}
                          position: {type: integer, minimum: 0, description: Its number on that GPU in nvidia-smi.}
                          memoryPercent: {type: integer, minimum: 0, maximum: 100, description: Its part of that GPU's memory.}
                          cores: {type: integer, minimum: 0, maximum: 100, description: Its part of that GPU's compute.}
                          share: {type: number, minimum: 0, maximum: 1, description: The part of that GPU's cost that it has.}
                          countsAsGPU: {type: boolean, description: "Whether a request for a whole GPU may get it, as with migStrategy: single."}
                      topology:
                        type: object
                        description: How the GPU is connected.
                        properties:
                          numaNode: {type: integer, description: Absent where the machine names none.}
                          nvswitch: {type: boolean, description: Whether it has a link to an NVSwitch.}
                          nvlinks:
                            type: array
                            description: For each GPU index, the direct NVLinks to that GPU.
                            maxItems: 64
                            items: {type: integer, minimum: 0, maximum: 1000}
                          pcie:
                            type: array
                            description: >-
                              For each GPU index, the distance over PCIe: 0 same board, 10 one
                              switch, 20 several, 30 host bridge, 40 NUMA node, 50 system.
                            maxItems: 64
                            items: {type: integer, minimum: 0, maximum: 50}
                usage:
                  type: object
                  description: A summary for people. The operator writes it, and reads back only the fences and the moves.
                  properties:
                    ready: {type: string, description: "True when slices can be placed here, else False."}
                    reason: {type: string, description: "Why the node is not ready, or what else is wrong."}
                    model: {type: string, description: "The GPU models, marked when simulated."}
                    gpus: {type: string, description: Healthy GPUs out of all.}
                    cordoned: {type: string, description: The indexes of cordoned GPUs.}
                    memory: {type: string, description: GPU memory booked out of the total.}
                    cores: {type: string, description: "Compute booked out of the total, at 100 a GPU."}
                    largest: {type: string, description: The memory of the largest slice that still fits.}
                    pods: {type: integer, description: The number of pods that hold slices.}
                    idleAfterSeconds:
                      type: array
                      description: The idleAfter of the pods here. The agent reports at once when a pod passes one, or works again.
                      items: {type: integer}
                    moves:
                      type: object
                      description: The room that is held here for the successors of moved pods, by the UID of the moved pod.
                      additionalProperties:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    fences:
                      type: array
                      description: The room that is kept here for pods that have waited long, or that are to replace a lost one.
                      items:
                        type: object
                        properties:
                          pod: {type: string, description: The namespace and name of the pod.}
                          uid: {type: string, description: The UID of the pod.}
                          gang: {type: string, description: "The pod's gang, where the room is for its replacement."}
                          containers:
                            type: object
                            description: The slices that are kept, as in the annotation vgpu.io/slices.
                            x-kubernetes-preserve-unknown-fields: true
