apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: vgpureservations.vgpu.io
spec:
  group: vgpu.io
  scope: Cluster
  names:
    kind: VGPUReservation
    plural: vgpureservations
    singular: vgpureservation
    shortNames: [vgr]
    categories: [vgpu]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Queue, type: string, jsonPath: .spec.queue}
        - {name: State, type: string, jsonPath: .status.state}
        - {name: GPUs, type: string, jsonPath: .status.gpus}
        - {name: Used, type: string, jsonPath: .status.used}
        - {name: Lent, type: string, jsonPath: .status.lent}
        - {name: Start, type: string, jsonPath: .spec.start}
        - {name: End, type: string, jsonPath: .spec.end}
        - {name: Reason, type: string, jsonPath: .status.reason}
        - {name: Pool, type: string, priority: 1, jsonPath: .spec.pool}
        - {name: Message, type: string, priority: 1, jsonPath: .status.message}
      schema:
        openAPIV3Schema:
          type: object
          description: >-
            Whole GPUs that are kept for one queue for a time, on as few nodes as possible, with
            their share of CPU and RAM. They are lent to others until the start.
          required: [spec]
          properties:
            spec:
              type: object
              description: Every field can be changed later.
              required: [queue, gpus, end]
              x-kubernetes-validations:
                - rule: "!has(self.start) || self.start < self.end"
                  message: end must be after start
              properties:
                queue:
                  type: string
                  description: The VGPUQueue whose pods may use the GPUs, with the queues below it.
                  minLength: 1
                  maxLength: 253
                gpus:
                  type: integer
                  description: The number of whole GPUs.
                  minimum: 1
                  maximum: 10000
                start:
                  type: string
                  format: date-time
                  description: When the GPUs must be free, such as 2027-03-05T09:00:00Z. Default now.
                  maxLength: 40
                end:
                  type: string
                  format: date-time
                  description: When the GPUs are open to all again. Nothing is evicted then.
                  maxLength: 40
                pool:
                  type: string
                  description: Only GPUs of this pool. Default any.
                  maxLength: 63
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
            status:
              type: object
              description: Written by the operator. Amounts are in GPUs.
              properties:
                observedGeneration: {type: integer, description: The generation that this is about.}
                state: {type: string, description: "Scheduled, Clearing, Active, Short or Ended."}
                reason: {type: string, description: "Why it is short, as one word."}
                message: {type: string, description: "Why it is short, with the cure."}
                gpus: {type: string, description: "Those that it can count on, of those that it wants."}
                used: {type: string, description: What its queue's pods have on them.}
                lent: {type: string, description: What other queues' pods have on them.}
                nodes:
                  type: array
                  description: The GPUs that were chosen. A new leader keeps them.
                  items:
                    type: object
                    required: [name, gpus]
                    properties:
                      name: {type: string, description: The node's name.}
                      gpus: {type: array, description: Their UUIDs., items: {type: string}}
