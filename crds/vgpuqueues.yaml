apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: vgpuqueues.vgpu.io
spec:
  group: vgpu.io
  scope: Cluster
  names:
    kind: VGPUQueue
    plural: vgpuqueues
    singular: vgpuqueue
    shortNames: [vgq]
    categories: [vgpu]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Parent, type: string, jsonPath: .spec.parent}
        - {name: Used, type: string, jsonPath: .status.used}
        - {name: Guaranteed, type: string, jsonPath: .status.guaranteed}
        - {name: Limit, type: string, jsonPath: .status.limit}
        - {name: Waiting, type: integer, jsonPath: .status.waiting}
        - {name: Valid, type: string, jsonPath: .status.valid}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Pools, type: string, jsonPath: .status.poolUse}
        - {name: Reason, type: string, priority: 1, jsonPath: .status.reason}
      schema:
        openAPIV3Schema:
          type: object
          description: >-
            A team's share of the GPUs. A pod joins a queue through the label vgpu.io/queue, on
            itself or on its namespace. A slice counts as the larger of its shares of a GPU's memory
            and compute.
          x-kubernetes-validations:
            - rule: self.?spec.?parent.orValue('') != self.metadata.name
              message: a queue cannot be its own parent
          properties:
            spec:
              type: object
              description: Every field is optional.
              default: {}
              x-kubernetes-validations:
                - rule: >-
                    !has(self.guaranteed) || !has(self.limit) ||
                    !quantity(string(self.guaranteed)).isGreaterThan(quantity(string(self.limit)))
                  message: guaranteed is above limit; lower one or raise the other
              properties:
                parent:
                  type: string
                  description: The queue above this one. Only a queue without children takes pods.
                  maxLength: 253
                guaranteed:
                  x-kubernetes-int-or-string: true
                  description: >-
                    The GPUs in no pool that the queue can take back from borrowers, such as 2, "1.5"
                    or 500m. Its children's guarantees must fit within it. Default 0.
                  maxLength: 20
                  x-kubernetes-validations:
                    - {rule: "type(self) == string || self >= 0", message: must not be negative}
                  pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)[mk]?$
                limit:
                  x-kubernetes-int-or-string: true
                  description: The most GPUs that the queue can use in all, with what it borrows. Default none.
                  maxLength: 20
                  x-kubernetes-validations:
                    - {rule: "type(self) == string || self >= 0", message: must not be negative}
                  pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)[mk]?$
                pools:
                  type: object
                  description: >-
                    Its share of each kind of GPU, by the pool that a VGPUProfile names. A pool that
                    is left out has no guarantee and no limit of its own.
                  maxProperties: 32
                  x-kubernetes-validations:
                    - rule: self.all(name, name.matches('^[a-z0-9]([-a-z0-9_.]{0,61}[a-z0-9])?$'))
                      message: write a pool's name as in its VGPUProfile, in lower case
                  additionalProperties:
                    type: object
                    description: The queue's share of one pool.
                    # Before Kubernetes 1.34, a rule about these amounts is thought to cost too much.
                    properties:
                      guaranteed:
                        x-kubernetes-int-or-string: true
                        description: The GPUs of the pool that it can take back from borrowers. Default 0.
                        maxLength: 20
                        minimum: 0
                        pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)[mk]?$
                      limit:
                        x-kubernetes-int-or-string: true
                        description: The most GPUs of the pool that it can use. Default none.
                        maxLength: 20
                        minimum: 0
                        pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)[mk]?$
                weight:
                  type: number
                  description: Its share of idle GPUs, against its siblings' weights. Default 1.
                  minimum: 0
                  exclusiveMinimum: true
                  maximum: 1000000
                minRuntime:
                  x-kubernetes-int-or-string: true
                  description: >-
                    Work that has run for less than this is not preempted or reclaimed. A duration
                    such as 90s, 10m or 1h30m. Default the parent's, or else 0.
                  maxLength: 20
                  x-kubernetes-validations:
                    - rule: >-
                        string(self) == '0' ||
                        string(self).matches('^(([0-9]+([.][0-9]*)?|[.][0-9]+)(h|m|s|ms|us|ns))+$') &&
                        duration(string(self)) <= duration('8760h')
                      message: write a duration such as 90s, 10m or 1h30m, up to 8760h
                idleAfter:
                  x-kubernetes-int-or-string: true
                  description: >-
                    Work whose GPUs have been idle for this long makes way for any waiting request.
                    A duration such as 30m or 8h, or 0 for never. Default the parent's, or else never.
                  maxLength: 20
                  x-kubernetes-validations:
                    - rule: >-
                        string(self) == '0' ||
                        string(self).matches('^(([0-9]+([.][0-9]*)?|[.][0-9]+)(h|m|s|ms|us|ns))+$') &&
                        duration(string(self)) <= duration('8760h')
                      message: write a duration such as 90s, 10m or 1h30m, up to 8760h
                namespaces:
                  type: array
                  description: The namespaces whose pods may use it and the queues below it. Default all.
                  maxItems: 1024
                  items: {type: string, maxLength: 63}
            status:
              type: object
              description: Written by the operator, for people. Amounts are in GPUs.
              properties:
                used: {type: string, description: What it and the queues below it have or are promised.}
                guaranteed: {type: string, description: "Its guarantees in all pools and in none, added up."}
                limit: {type: string, description: "spec.limit, as a plain number, or none."}
                pools:
                  type: array
                  description: The same for each pool that it has a share of or uses.
                  items:
                    type: object
                    description: Its amounts in one pool.
                    properties:
                      name: {type: string, description: Empty for the GPUs in no pool.}
                      used: {type: string, description: What it and the queues below it have there.}
                      guaranteed: {type: string, description: Its guarantee there.}
                      limit: {type: string, description: "The pool's own limit, or none."}
                poolUse: {type: string, description: "Used and guaranteed by pool, as in h100=3/4."}
                waiting: {type: integer, description: The pods in or below it that have no node.}
                valid: {type: string, description: "True, or False when it admits nothing."}
                reason: {type: string, description: Why it is not valid.}
