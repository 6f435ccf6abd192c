# For `promtool test rules`. One sample a minute. Each query lists all that an alert fires for, so
# the other input series are cases in which it must stay quiet.
rule_files:
  - ../../manifests/chart/monitoring/alerts.yaml
  - ../../manifests/chart/monitoring/hami.yaml
tests:
  - name: a change of leader is quiet, and standbys alone are not
    interval: 1m
    input_series:
      - {series: 'vgpu_leader{pod="a"}', values: 1 1 stale}
      - {series: 'vgpu_leader{pod="b"}', values: 0 0 0 1 1 0x5}
    promql_expr_test:
      - {eval_time: 2m, expr: &no-leader 'ALERTS{alertname="VGPUNoLeader", alertstate="firing"}'}
      - {eval_time: 4m, expr: *no-leader}
      - eval_time: 7m
        expr: *no-leader
        exp_samples: &leaderless
          - {value: 1, labels: 'ALERTS{alertname="VGPUNoLeader", alertstate="firing", severity="critical"}'}

  - name: a pod is named after four idle hours, but not one that works now and then or is not measured
    interval: 1h
    input_series:
      - {series: 'vgpu_pod_idle_seconds{node="n", namespace="ml", pod="forgotten"}', values: 0+3600x5}
      - {series: 'vgpu_pod_idle_seconds{node="n", namespace="ml", pod="hourly"}', values: 3000x5}
      - {series: 'vgpu_pod_idle_seconds{node="n", namespace="ml", pod="unmeasured"}', values: 0+3600x3 stale}
    promql_expr_test:
      - {eval_time: 4h, expr: &idle 'ALERTS{alertname="VGPUIdlePod", alertstate="firing"}'}
      - eval_time: 5h
        expr: *idle
        exp_samples:
          - {value: 1, labels: 'ALERTS{alertname="VGPUIdlePod", alertstate="firing", severity="info", namespace="ml", pod="forgotten"}'}

  - name: no operator answers at all
    interval: 1m
    promql_expr_test:
      - {eval_time: 2m, expr: *no-leader, exp_samples: *leaderless}

  - name: a GPU stays unhealthy while its agent is replaced
    interval: 1m
    input_series:
      - {series: 'vgpu_gpu_healthy{node="n", gpu="bad", model="T4", pod="old"}', values: 1 0 0 stale}
      - {series: 'vgpu_gpu_healthy{node="n", gpu="bad", model="T4", pod="new"}', values: _ _ 0 0}
      - {series: 'vgpu_gpu_healthy{node="n", gpu="good", model="T4"}', values: 1x3}
    promql_expr_test:
      - {eval_time: 2m, expr: &unhealthy 'ALERTS{alertname="VGPUUnhealthyGPU", alertstate="firing"}'}
      - eval_time: 3m
        expr: *unhealthy
        exp_samples:
          - {value: 1, labels: 'ALERTS{alertname="VGPUUnhealthyGPU", alertstate="firing", severity="warning", node="n", gpu="bad", model="T4"}'}

  - name: a node has either no agent or another trouble, and a restart is neither
    interval: 1m
    input_series:
      - {series: 'vgpu_node_ready{node="well"}', values: 1x20}
      - {series: 'vgpu_enforcement{node="well"}', values: 1x20}
      - {series: 'up{job="vgpu-agent", node="well"}', values: 1x20}
      - {series: 'vgpu_node_ready{node="restarted"}', values: 1x13 0 0 1x5}
      - {series: 'vgpu_enforcement{node="restarted"}', values: 1x13 stale _ 1x5}
      - {series: 'vgpu_node_ready{node="deserted"}', values: 0x20}
      - {series: 'up{job="vgpu-agent", node="never-started"}', values: 0x20}
      - {series: 'vgpu_node_ready{node="no-driver"}', values: 0x20}
      - {series: 'vgpu_enforcement{node="no-driver"}', values: 1x20}
      - {series: 'up{job="another", node="not-ours"}', values: 0x20}
      - {series: 'up{job="vgpu-agent", instance="without-a-node-label"}', values: 1x20}
    promql_expr_test:
      - {eval_time: 9m, expr: &missing 'ALERTS{alertname="VGPUAgentMissing", alertstate="firing"}'}
      - eval_time: 15m
        expr: *missing
        exp_samples:
          - {value: 1, labels: 'ALERTS{alertname="VGPUAgentMissing", alertstate="firing", severity="warning", node="deserted"}'}
          - {value: 1, labels: 'ALERTS{alertname="VGPUAgentMissing", alertstate="firing", severity="warning", node="never-started"}'}
      - {eval_time: 14m, expr: &unready 'ALERTS{alertname="VGPUNodeNotReady", alertstate="firing"}'}
      - eval_time: 15m
        expr: *unready
        exp_samples:
          - {value: 1, labels: 'ALERTS{alertname="VGPUNodeNotReady", alertstate="firing", severity="warning", node="no-driver"}'}

  - name: a new node has time to get its library
    interval: 1m
    input_series:
      - {series: 'vgpu_node_problem{node="lost", type="NotEnforcing", reason="LibraryMissing"}', values: 1x10}
      - {series: 'vgpu_node_problem{node="new", type="NotEnforcing", reason="LibraryMissing"}', values: 1x5 stale}
      - {series: 'vgpu_node_problem{node="mig", type="GPUsSkipped", reason="Unusable"}', values: 1x10}
    promql_expr_test:
      - {eval_time: 5m, expr: &lost 'ALERTS{alertname="VGPUEnforcementLost", alertstate="firing"}'}
      - eval_time: 10m
        expr: *lost
        exp_samples:
          - {value: 1, labels: 'ALERTS{alertname="VGPUEnforcementLost", alertstate="firing", severity="warning", node="lost", reason="LibraryMissing"}'}

  - name: a lasting excess fires, and a short one does not
    interval: 1m
    input_series:
      - {series: 'vgpu_slice_violation{node="n", namespace="ml", pod="greedy", container="main", gpu="g", kind="SliceExceeded"}', values: 1x2}
      - {series: 'vgpu_slice_violation{node="n", namespace="ml", pod="brief", container="main", gpu="g", kind="SliceExceeded"}', values: 1 1 stale}
    promql_expr_test:
      - {eval_time: 1m, expr: &exceeded 'ALERTS{alertname="VGPUSliceExceeded", alertstate="firing"}'}
      - eval_time: 2m
        expr: *exceeded
        exp_samples:
          - {value: 1, labels: 'ALERTS{alertname="VGPUSliceExceeded", alertstate="firing", severity="warning", node="n", namespace="ml", pod="greedy", container="main", gpu="g", kind="SliceExceeded"}'}

  - name: only the watchdog's evictions fire, and only for a while
    interval: 1m
    input_series:
      - {series: 'vgpu_evictions_total{rule="watchdog"}', values: 3x4 4x20}
      - {series: 'vgpu_evictions_total{rule="reclaim"}', values: 0+1x25}
    promql_expr_test:
      - {eval_time: 4m, expr: &evicted 'ALERTS{alertname="VGPUWatchdogEvicted", alertstate="firing"}'}
      - eval_time: 5m
        expr: *evicted
        exp_samples:
          - {value: 1, labels: 'ALERTS{alertname="VGPUWatchdogEvicted", alertstate="firing", severity="info"}'}
      - {eval_time: 21m, expr: *evicted}

  - name: an hour's wait fires, unless it is for the team's own limit
    interval: 1m
    input_series:
      - {series: 'vgpu_longest_wait_seconds{reason="NoCapacity"}', values: 0+60x70}
      - {series: 'vgpu_longest_wait_seconds{reason="Fragmented"}', values: 600x70}
      - {series: 'vgpu_longest_wait_seconds{reason="OverLimit"}', values: 0+60x70}
      - {series: 'vgpu_longest_wait_seconds{reason="OverQuota"}', values: 0+60x70}
    promql_expr_test:
      - {eval_time: 65m, expr: &long-wait 'ALERTS{alertname="VGPULongWait", alertstate="firing"}'}
      - eval_time: 66m
        expr: *long-wait
        exp_samples:
          - {value: 1, labels: 'ALERTS{alertname="VGPULongWait", alertstate="firing", severity="warning", reason="NoCapacity"}'}

  - name: steady throttling fires, and one burst does not
    interval: 1m
    input_series:
      - {series: 'vgpu_throttled_seconds_total{write="bind"}', values: 0+60x20}
      - {series: 'vgpu_throttled_seconds_total{write="report"}', values: 0 5000x19}
    promql_expr_test:
      - {eval_time: 5m, expr: &throttled 'ALERTS{alertname="VGPUThrottled", alertstate="firing"}'}
      - eval_time: 15m
        expr: *throttled
        exp_samples:
          - {value: 1, labels: 'ALERTS{alertname="VGPUThrottled", alertstate="firing", severity="warning", write="bind"}'}

  - name: a GPU with nothing to book has no ratio, and HAMi's series end with their GPU
    interval: 1m
    input_series:
      - {series: 'vgpu_gpu_info{node="n", gpu="a", index="0", model="Tesla T4"}', values: 1 stale}
      - {series: 'vgpu_gpu_bookable_memory_bytes{node="n", gpu="a"}', values: 400 400}
      - {series: 'vgpu_gpu_booked_memory_bytes{node="n", gpu="a"}', values: 100 100}
      - {series: 'vgpu_gpu_info{node="n", gpu="b", index="1", model="Tesla T4"}', values: 1 1}
      - {series: 'vgpu_gpu_bookable_memory_bytes{node="n", gpu="b"}', values: 0 0}
      - {series: 'vgpu_gpu_booked_memory_bytes{node="n", gpu="b"}', values: 100 100}
    promql_expr_test:
      - eval_time: 0m
        expr: hami_node_gpu_memory_allocated_ratio
        exp_samples:
          - {value: 0.25, labels: 'hami_node_gpu_memory_allocated_ratio{node="n", device_uuid="a", device_index="0", device_type="NVIDIA-Tesla T4", zone="vGPU"}'}
      - {eval_time: 1m, expr: hami_node_gpu_memory_allocated_ratio}
