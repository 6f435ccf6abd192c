# A rule file for Prometheus. The chart wraps it in a PrometheusRule.
# `max by` drops the target's labels, so an alert outlives a restart or a change of leader.
groups:
  - name: vgpu
    rules:
      - alert: VGPUNoLeader
        expr: absent(vgpu_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No operator leads, so no slice pod is scheduled.
          description: >-
            Run `vgpu doctor`, and read the log of the vgpu-operator Deployment. If it does lead,
            Prometheus is not scraping it.

      - alert: VGPUUnhealthyGPU
        expr: max by (node, gpu, model) (vgpu_gpu_healthy) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gpu }} on {{ $labels.node }} is out of service."
          description: >-
            `vgpu status {{ $labels.node }}` gives the fault and the pods on it. Reset the GPU or
            reboot the node. If the fault is harmless, run
            `vgpu clear-fault {{ $labels.node }} {{ $labels.gpu }}`.

      # The operator knows the nodes that once had an agent, and `up` those where none has started.
      - alert: VGPUAgentMissing
        expr: |
          group by (node) (vgpu_node_ready or up{job="vgpu-agent", node!=""})
          unless on (node) vgpu_enforcement
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No agent answers on {{ $labels.node }}.
          description: >-
            Run `vgpu doctor`, and describe the node's vgpu-agent pod. If the node has left for
            good, run `kubectl delete vgpunode {{ $labels.node }}`.

      - alert: VGPUNodeNotReady
        expr: max by (node) (vgpu_node_ready) == 0 and on (node) vgpu_enforcement
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has an agent, but takes no slices."
          description: >-
            `kubectl get vgpunode {{ $labels.node }} -o wide` says why, and `vgpu doctor` gives the
            fix.

      - alert: VGPUEnforcementLost
        expr: max by (node, reason) (vgpu_node_problem{type="NotEnforcing"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} lacks the enforcement that was asked for ({{ $labels.reason }})."
          description: >-
            `kubectl get vgpunode {{ $labels.node }} -o wide` says what is missing. If that leaves
            only the watchdog, the node takes no part-GPU slices. Repair the vgpu-preload DaemonSet,
            or upgrade the driver, or unset driverLimits.

      - alert: VGPUSliceExceeded
        expr: max by (node, namespace, pod, container, gpu, kind) (vgpu_slice_violation)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            Container {{ $labels.container }} of {{ $labels.namespace }}/{{ $labels.pod }} is
            outside its slice ({{ $labels.kind }}).
          description: >-
            `kubectl describe pod -n {{ $labels.namespace }} {{ $labels.pod }}` gives the amounts.
            Raise its vgpu.io/memory, or make it use less, and only on the GPUs in VGPU_GPUS.

      # A pod that is far over is evicted before VGPUSliceExceeded can fire.
      - alert: VGPUWatchdogEvicted
        expr: sum(increase(vgpu_evictions_total{rule="watchdog"}[15m])) > 0
        labels: {severity: info}
        annotations:
          summary: A pod was evicted for staying outside its slice.
          description: >-
            `kubectl get events -A --field-selector reason=Evicted` names it. Raise its
            vgpu.io/memory, or make it use less.

      - alert: VGPUIdlePod
        expr: max by (namespace, pod) (vgpu_pod_idle_seconds) > 4 * 3600
        labels: {severity: info}
        annotations:
          summary: >-
            {{ $labels.namespace }}/{{ $labels.pod }} has left its GPUs idle for
            {{ $value | humanizeDuration }}.
          description: >-
            `vgpu top -n {{ $labels.namespace }}` shows what it has booked. Stop it, or give it a
            smaller slice.

      # Waiting behind one's own limit or quota is what those are for.
      - alert: VGPULongWait
        expr: max by (reason) (vgpu_longest_wait_seconds{reason!~"OverLimit|OverQuota"}) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A pod has waited for {{ $value | humanizeDuration }} ({{ $labels.reason }}).
          description: >-
            Find it with `kubectl get pods -A --field-selector status.phase=Pending`, and run
            `vgpu explain` on it. Correct its request, raise its queue's guarantee, or add GPUs.

      - alert: VGPUThrottled
        expr: sum by (write) (rate(vgpu_throttled_seconds_total[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The operator's {{ $labels.write }}s keep waiting for its own rate limit.
          description: Raise the chart's operator.kubeQPS and operator.kubeBurst.
