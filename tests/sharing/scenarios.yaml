# Worked cases for queues, gangs and eviction.
# - memoryMiB and cores are for each GPU. Earlier in a list means older.
# - A gang that is used but not listed has no size.
# - evictedCount and evictedFrom: exactly that many victims, all from that list.

- name: every-device-of-a-pod-is-charged
  why: Two half slices cost one GPU, which fills the limit although devices are idle.
  nodes: [{name: n1, gpus: 4, memoryMiB: 16000, cpu: 32}]
  queues: [{name: a, parent: null, guaranteed: 1, limit: 1, weight: 1}]
  running: []
  pending:
    - {name: pair, count: 2, memoryMiB: 8000, cores: 50, queue: a, priority: 5, gang: null, cpu: 1}
    - {name: quarter, count: 1, memoryMiB: 4000, cores: 25, queue: a, priority: 0, gang: null, cpu: 1}
  gangs: []
  expect: {bound: [pair], pending: [quarter], evicted: []}

- name: charge-depends-on-the-device-model
  why: The same slice costs 1 on the small card and 0.25 on the large one, so a limit of 0.5 admits two, both on the large card.
  nodes:
    - {name: n1, gpus: 1, memoryMiB: 20000, cpu: 32}
    - {name: n2, gpus: 1, memoryMiB: 80000, cpu: 32}
  queues: [{name: a, parent: null, guaranteed: 0.5, limit: 0.5, weight: 1}]
  running: []
  pending:
    - {name: p1, count: 1, memoryMiB: 20000, cores: 10, queue: a, priority: 3, gang: null, cpu: 1}
    - {name: p2, count: 1, memoryMiB: 20000, cores: 10, queue: a, priority: 2, gang: null, cpu: 1}
    - {name: p3, count: 1, memoryMiB: 20000, cores: 10, queue: a, priority: 1, gang: null, cpu: 1}
  gangs: []
  expect: {bound: [p1, p2], pending: [p3], evicted: []}

- name: weights-divide-idle-capacity
  why: Four idle GPUs go three to one by weight, whatever the priorities in the other queue.
  nodes: [{name: n1, gpus: 4, memoryMiB: 16000, cpu: 32}]
  queues:
    - {name: a, parent: null, guaranteed: 0, limit: 4, weight: 3}
    - {name: b, parent: null, guaranteed: 0, limit: 4, weight: 1}
  running: []
  pending:
    - {name: b1, count: 1, memoryMiB: 16000, cores: 100, queue: b, priority: 20, gang: null, cpu: 1}
    - {name: b2, count: 1, memoryMiB: 16000, cores: 100, queue: b, priority: 10, gang: null, cpu: 1}
    - {name: a1, count: 1, memoryMiB: 16000, cores: 100, queue: a, priority: 4, gang: null, cpu: 1}
    - {name: a2, count: 1, memoryMiB: 16000, cores: 100, queue: a, priority: 3, gang: null, cpu: 1}
    - {name: a3, count: 1, memoryMiB: 16000, cores: 100, queue: a, priority: 2, gang: null, cpu: 1}
    - {name: a4, count: 1, memoryMiB: 16000, cores: 100, queue: a, priority: 1, gang: null, cpu: 1}
  gangs: []
  expect: {bound: [a1, a2, a3, b1], pending: [a4, b2], evicted: []}

- name: guarantee-above-limit-admits-nothing
  why: The deliberately invalid queue admits nothing, whether rejected or merely marked invalid, and the valid one carries on.
  nodes: [{name: n1, gpus: 4, memoryMiB: 16000, cpu: 32}]
  queues:
    - {name: bad, parent: null, guaranteed: 3, limit: 2, weight: 1}
    - {name: good, parent: null, guaranteed: 1, limit: 2, weight: 1}
  running: []
  pending:
    - {name: in-bad, count: 1, memoryMiB: 4000, cores: 25, queue: bad, priority: 0, gang: null, cpu: 1}
    - {name: in-good, count: 1, memoryMiB: 4000, cores: 25, queue: good, priority: 0, gang: null, cpu: 1}
  gangs: []
  expect: {bound: [in-good], pending: [in-bad], evicted: []}

- name: gang-that-fits-only-in-total-takes-nothing
  why: Three 10000 MiB slices fit the summed memory but not two devices, so none binds and the later pod is not blocked.
  nodes: [{name: n1, gpus: 2, memoryMiB: 16000, cpu: 32}]
  running: []
  pending:
    - {name: g0, count: 1, memoryMiB: 10000, cores: 30, queue: null, priority: 5, gang: g, cpu: 1}
    - {name: g1, count: 1, memoryMiB: 10000, cores: 30, queue: null, priority: 5, gang: g, cpu: 1}
    - {name: g2, count: 1, memoryMiB: 10000, cores: 30, queue: null, priority: 5, gang: g, cpu: 1}
    - {name: solo, count: 1, memoryMiB: 12000, cores: 50, queue: null, priority: 0, gang: null, cpu: 1}
  gangs: [{name: g, minMember: 3}]
  expect: {bound: [solo], pending: [g0, g1, g2], evicted: []}

- name: interleaved-gangs-do-not-deadlock
  why: The higher-priority gang binds whole and the other leaves the spare GPU unused.
  nodes: [{name: n1, gpus: 3, memoryMiB: 24000, cpu: 32}]
  running: []
  pending:
    - {name: blue0, count: 1, memoryMiB: 24000, cores: 100, queue: null, priority: 1, gang: blue, cpu: 1}
    - {name: red0, count: 1, memoryMiB: 24000, cores: 100, queue: null, priority: 2, gang: red, cpu: 1}
    - {name: blue1, count: 1, memoryMiB: 24000, cores: 100, queue: null, priority: 1, gang: blue, cpu: 1}
    - {name: red1, count: 1, memoryMiB: 24000, cores: 100, queue: null, priority: 2, gang: red, cpu: 1}
  gangs: [{name: blue, minMember: 2}, {name: red, minMember: 2}]
  expect: {bound: [red0, red1], pending: [blue0, blue1], evicted: []}

- name: missing-or-short-group-holds-and-evicts-nothing
  why: Group ghost is deliberately undeclared and group short lacks a member, so neither takes the idle GPU nor evicts.
  nodes: [{name: n1, gpus: 2, memoryMiB: 16000, cpu: 32}]
  running:
    - {name: low, node: n1, gpu: [0], memoryMiB: 16000, cores: 100, queue: null, priority: 0, gang: null, cpu: 1}
  pending:
    - {name: ghost0, count: 1, memoryMiB: 16000, cores: 100, queue: null, priority: 9, gang: ghost, cpu: 1}
    - {name: short0, count: 1, memoryMiB: 8000, cores: 50, queue: null, priority: 9, gang: short, cpu: 1}
    - {name: short1, count: 1, memoryMiB: 8000, cores: 50, queue: null, priority: 9, gang: short, cpu: 1}
    - {name: solo, count: 1, memoryMiB: 16000, cores: 100, queue: null, priority: 0, gang: null, cpu: 1}
  gangs: [{name: short, minMember: 3}]
  expect: {bound: [solo], pending: [ghost0, short0, short1], evicted: []}

- name: half-bound-gang-is-completed-first
  why: As after a restart in mid-bind, the rest of a partly bound core goes ahead of an older lone pod.
  nodes: [{name: n1, gpus: 2, memoryMiB: 16000, cpu: 32}]
  running:
    - {name: g0, node: n1, gpu: [0], memoryMiB: 16000, cores: 100, queue: null, priority: 0, gang: g, cpu: 1}
  pending:
    - {name: early, count: 1, memoryMiB: 16000, cores: 100, queue: null, priority: 0, gang: null, cpu: 1}
    - {name: g1, count: 1, memoryMiB: 16000, cores: 100, queue: null, priority: 0, gang: g, cpu: 1}
  gangs: [{name: g, minMember: 2}]
  expect: {bound: [g1], pending: [early], evicted: []}

- name: cpu-only-launcher-joins-a-full-gpu-queue
  why: The workers reclaim exactly up to the limit, and the launcher costs no quota and needs no victim.
  nodes: [{name: n1, gpus: 2, memoryMiB: 16000, cpu: 32}]
  queues:
    - {name: a, parent: null, guaranteed: 2, limit: 2, weight: 1}
    - {name: b, parent: null, guaranteed: 0, limit: 2, weight: 1}
  running:
    - {name: b1, node: n1, gpu: [0], memoryMiB: 16000, cores: 100, queue: b, priority: 5, gang: null, cpu: 2}
    - {name: b2, node: n1, gpu: [1], memoryMiB: 16000, cores: 100, queue: b, priority: 5, gang: null, cpu: 2}
    - {name: bystander, node: n1, gpu: [], memoryMiB: 0, cores: 0, queue: b, priority: 0, gang: null, cpu: 4}
  pending:
    - {name: w0, count: 1, memoryMiB: 16000, cores: 100, queue: a, priority: 0, gang: mpi, cpu: 2}
    - {name: w1, count: 1, memoryMiB: 16000, cores: 100, queue: a, priority: 0, gang: mpi, cpu: 2}
    - {name: launcher, count: 0, memoryMiB: 0, cores: 0, queue: a, priority: 0, gang: mpi, cpu: 3}
  gangs: [{name: mpi, minMember: 3}]
  expect: {bound: [launcher, w0, w1], pending: [], evicted: [b1, b2]}

- name: cpu-only-pod-cannot-claim-a-gpu-guarantee
  why: A request with no GPU charge may not reclaim, even from a borrower holding all the CPU.
  nodes: [{name: n1, gpus: 1, memoryMiB: 16000, cpu: 8}]
  queues:
    - {name: a, parent: null, guaranteed: 1, limit: 1, weight: 1}
    - {name: b, parent: null, guaranteed: 0, limit: 1, weight: 1}
  running:
    - {name: b1, node: n1, gpu: [0], memoryMiB: 16000, cores: 100, queue: b, priority: 0, gang: null, cpu: 7}
  pending:
    - {name: etl, count: 0, memoryMiB: 0, cores: 0, queue: a, priority: 50, gang: null, cpu: 4}
  gangs: []
  expect: {bound: [], pending: [etl], evicted: []}

- name: lowest-priority-goes-and-equals-are-safe
  why: The urgent pod takes the lowest-priority victim, and the next pod cannot evict its equal.
  nodes: [{name: n1, gpus: 2, memoryMiB: 16000, cpu: 32}]
  running:
    - {name: low, node: n1, gpu: [1], memoryMiB: 16000, cores: 100, queue: null, priority: 1, gang: null, cpu: 1}
    - {name: mid, node: n1, gpu: [0], memoryMiB: 16000, cores: 100, queue: null, priority: 5, gang: null, cpu: 1}
  pending:
    - {name: peer, count: 1, memoryMiB: 16000, cores: 100, queue: null, priority: 5, gang: null, cpu: 1}
    - {name: urgent, count: 1, memoryMiB: 16000, cores: 100, queue: null, priority: 10, gang: null, cpu: 1}
  gangs: []
  expect: {bound: [urgent], pending: [peer], evicted: [low]}

- name: failed-gang-attempt-leaves-no-trace
  why: Only one of two members could be placed, so its speculative victim stays and the later slice sees the true free memory.
  nodes:
    - {name: n1, gpus: 1, memoryMiB: 16000, cpu: 32}
    - {name: n2, gpus: 1, memoryMiB: 16000, cpu: 32}
  running:
    - {name: low, node: n1, gpu: [0], memoryMiB: 10000, cores: 40, queue: null, priority: 0, gang: null, cpu: 1}
    - {name: vip, node: n2, gpu: [0], memoryMiB: 16000, cores: 100, queue: null, priority: 50, gang: null, cpu: 1}
  pending:
    - {name: g0, count: 1, memoryMiB: 16000, cores: 100, queue: null, priority: 10, gang: g, cpu: 1}
    - {name: g1, count: 1, memoryMiB: 16000, cores: 100, queue: null, priority: 10, gang: g, cpu: 1}
    - {name: over, count: 1, memoryMiB: 7000, cores: 20, queue: null, priority: 0, gang: null, cpu: 1}
    - {name: snug, count: 1, memoryMiB: 6000, cores: 20, queue: null, priority: 0, gang: null, cpu: 1}
  gangs: [{name: g, minMember: 2}]
  expect: {bound: [snug], pending: [g0, g1, over], evicted: []}

- name: whole-gang-eviction-serves-the-next-claimant-once
  why: The first claimant evicts the gang on both nodes, the second uses the other freed GPU without a victim, and nothing is left for the third.
  nodes:
    - {name: n1, gpus: 1, memoryMiB: 16000, cpu: 32}
    - {name: n2, gpus: 1, memoryMiB: 16000, cpu: 32}
    - {name: n3, gpus: 1, memoryMiB: 16000, cpu: 32}
  running:
    - {name: g0, node: n1, gpu: [0], memoryMiB: 16000, cores: 100, queue: null, priority: 0, gang: g, cpu: 1}
    - {name: g1, node: n2, gpu: [0], memoryMiB: 16000, cores: 100, queue: null, priority: 0, gang: g, cpu: 1}
    - {name: solo, node: n3, gpu: [0], memoryMiB: 16000, cores: 100, queue: null, priority: 1, gang: null, cpu: 1}
  pending:
    - {name: p1, count: 1, memoryMiB: 16000, cores: 100, queue: null, priority: 10, gang: null, cpu: 1}
    - {name: p2, count: 1, memoryMiB: 16000, cores: 100, queue: null, priority: 9, gang: null, cpu: 1}
    - {name: p3, count: 1, memoryMiB: 16000, cores: 100, queue: null, priority: 1, gang: null, cpu: 1}
  gangs: [{name: g, minMember: 2}]
  expect: {bound: [p1, p2], pending: [p3], evicted: [g0, g1]}

- name: idle-device-is-promised-only-once
  why: The members cannot share the idle device so one victim goes, and the gang's holds keep the filler out without blocking the gang itself.
  nodes: [{name: n1, gpus: 2, memoryMiB: 16000, cpu: 32}]
  running:
    - {name: low, node: n1, gpu: [0], memoryMiB: 16000, cores: 100, queue: null, priority: 0, gang: null, cpu: 1}
  pending:
    - {name: filler, count: 1, memoryMiB: 8000, cores: 20, queue: null, priority: 0, gang: null, cpu: 1}
    - {name: g0, count: 1, memoryMiB: 10000, cores: 40, queue: null, priority: 10, gang: g, cpu: 1}
    - {name: g1, count: 1, memoryMiB: 10000, cores: 40, queue: null, priority: 10, gang: g, cpu: 1}
  gangs: [{name: g, minMember: 2}]
  expect: {bound: [g0, g1], pending: [filler], evicted: [low]}

- name: equal-tiers-lose-the-least-work
  why: With equal priorities, clearing the device that carries 0.5 beats clearing the one with three younger slices carrying 0.75.
  nodes: [{name: n1, gpus: 2, memoryMiB: 16000, cpu: 32}]
  running:
    - {name: old, node: n1, gpu: [1], memoryMiB: 8000, cores: 50, queue: null, priority: 0, gang: null, cpu: 1}
    - {name: s1, node: n1, gpu: [0], memoryMiB: 4000, cores: 25, queue: null, priority: 0, gang: null, cpu: 1}
    - {name: s2, node: n1, gpu: [0], memoryMiB: 4000, cores: 25, queue: null, priority: 0, gang: null, cpu: 1}
    - {name: s3, node: n1, gpu: [0], memoryMiB: 4000, cores: 25, queue: null, priority: 0, gang: null, cpu: 1}
  pending:
    - {name: whole, count: 1, memoryMiB: 16000, cores: 100, queue: null, priority: 10, gang: null, cpu: 1}
  gangs: []
  expect: {bound: [whole], pending: [], evicted: [old]}

- name: reclaim-ignores-priority-and-stops-at-the-guarantee
  why: Low-priority slices take back one GPU from high-priority borrowers and no more.
  nodes: [{name: n1, gpus: 2, memoryMiB: 16000, cpu: 32}]
  queues:
    - {name: a, parent: null, guaranteed: 1, limit: 2, weight: 1}
    - {name: b, parent: null, guaranteed: 0.5, limit: 2, weight: 1}
  running:
    - {name: b1, node: n1, gpu: [0], memoryMiB: 8000, cores: 50, queue: b, priority: 100, gang: null, cpu: 1}
    - {name: b2, node: n1, gpu: [0], memoryMiB: 8000, cores: 50, queue: b, priority: 100, gang: null, cpu: 1}
    - {name: b3, node: n1, gpu: [1], memoryMiB: 8000, cores: 50, queue: b, priority: 100, gang: null, cpu: 1}
    - {name: b4, node: n1, gpu: [1], memoryMiB: 8000, cores: 50, queue: b, priority: 100, gang: null, cpu: 1}
  pending:
    - {name: a1, count: 1, memoryMiB: 8000, cores: 50, queue: a, priority: 3, gang: null, cpu: 1}
    - {name: a2, count: 1, memoryMiB: 8000, cores: 50, queue: a, priority: 2, gang: null, cpu: 1}
    - {name: a3, count: 1, memoryMiB: 8000, cores: 50, queue: a, priority: 1, gang: null, cpu: 1}
  gangs: []
  expect: {bound: [a1, a2], pending: [a3], evictedCount: 2, evictedFrom: [b1, b2, b3, b4]}

- name: child-reclaims-on-its-parents-guarantee
  why: A leaf with no guarantee reclaims from another branch because its parent is entitled.
  nodes: [{name: n1, gpus: 2, memoryMiB: 16000, cpu: 32}]
  queues:
    - {name: east, parent: null, guaranteed: 1, limit: 2, weight: 1}
    - {name: west, parent: null, guaranteed: 1, limit: 2, weight: 1}
    - {name: e, parent: east, guaranteed: 0, limit: 2, weight: 1}
    - {name: w, parent: west, guaranteed: 0, limit: 2, weight: 1}
  running:
    - {name: w1, node: n1, gpu: [0], memoryMiB: 16000, cores: 100, queue: w, priority: 1, gang: null, cpu: 1}
    - {name: w2, node: n1, gpu: [1], memoryMiB: 16000, cores: 100, queue: w, priority: 2, gang: null, cpu: 1}
  pending:
    - {name: e1, count: 1, memoryMiB: 16000, cores: 100, queue: e, priority: 0, gang: null, cpu: 1}
  gangs: []
  expect: {bound: [e1], pending: [], evicted: [w1]}

- name: siblings-without-guarantees-never-reclaim
  why: A shared parent's guarantee, a larger weight and a higher priority give no claim on a sibling, which prevents the eviction cycle.
  nodes: [{name: n1, gpus: 2, memoryMiB: 16000, cpu: 32}]
  queues:
    - {name: org, parent: null, guaranteed: 2, limit: 2, weight: 1}
    - {name: a, parent: org, guaranteed: 0, limit: 2, weight: 5}
    - {name: b, parent: org, guaranteed: 0, limit: 2, weight: 1}
  running:
    - {name: b1, node: n1, gpu: [0], memoryMiB: 16000, cores: 100, queue: b, priority: 0, gang: null, cpu: 1}
    - {name: b2, node: n1, gpu: [1], memoryMiB: 16000, cores: 100, queue: b, priority: 0, gang: null, cpu: 1}
  pending:
    - {name: a1, count: 1, memoryMiB: 16000, cores: 100, queue: a, priority: 100, gang: null, cpu: 1}
  gangs: []
  expect: {bound: [], pending: [a1], evicted: []}

- name: biggest-borrower-pays-first
  why: With legal victims in three queues, the queue furthest over its guarantee loses its lowest-priority pod, ahead of lower priorities elsewhere.
  nodes: [{name: n1, gpus: 6, memoryMiB: 16000, cpu: 32}]
  queues:
    - {name: a, parent: null, guaranteed: 2, limit: 6, weight: 1}
    - {name: b, parent: null, guaranteed: 1, limit: 6, weight: 1}
    - {name: c, parent: null, guaranteed: 1, limit: 6, weight: 1}
  running:
    - {name: c1, node: n1, gpu: [3], memoryMiB: 16000, cores: 100, queue: c, priority: 7, gang: null, cpu: 1}
    - {name: c2, node: n1, gpu: [4], memoryMiB: 16000, cores: 100, queue: c, priority: 8, gang: null, cpu: 1}
    - {name: c3, node: n1, gpu: [5], memoryMiB: 16000, cores: 100, queue: c, priority: 9, gang: null, cpu: 1}
    - {name: b1, node: n1, gpu: [1], memoryMiB: 16000, cores: 100, queue: b, priority: 1, gang: null, cpu: 1}
    - {name: b2, node: n1, gpu: [2], memoryMiB: 16000, cores: 100, queue: b, priority: 1, gang: null, cpu: 1}
    - {name: a1, node: n1, gpu: [0], memoryMiB: 16000, cores: 100, queue: a, priority: 0, gang: null, cpu: 1}
  pending:
    - {name: a2, count: 1, memoryMiB: 16000, cores: 100, queue: a, priority: 5, gang: null, cpu: 1}
  gangs: []
  expect: {bound: [a2], pending: [], evicted: [c1]}

- name: straddling-gang-goes-whole-and-cannot-strike-back
  why: A gang partly above its queue's guarantee is reclaimed whole, and an identical gang from that queue cannot reclaim in return.
  nodes: [{name: n1, gpus: 2, memoryMiB: 16000, cpu: 32}]
  queues:
    - {name: a, parent: null, guaranteed: 1, limit: 2, weight: 1}
    - {name: b, parent: null, guaranteed: 1, limit: 2, weight: 1}
  running:
    - {name: g0, node: n1, gpu: [0], memoryMiB: 16000, cores: 100, queue: b, priority: 9, gang: g, cpu: 1}
    - {name: g1, node: n1, gpu: [1], memoryMiB: 16000, cores: 100, queue: b, priority: 9, gang: g, cpu: 1}
  pending:
    - {name: retry0, count: 1, memoryMiB: 16000, cores: 100, queue: b, priority: 9, gang: retry, cpu: 1}
    - {name: retry1, count: 1, memoryMiB: 16000, cores: 100, queue: b, priority: 9, gang: retry, cpu: 1}
    - {name: a1, count: 1, memoryMiB: 8000, cores: 50, queue: a, priority: 0, gang: null, cpu: 1}
  gangs: [{name: g, minMember: 2}, {name: retry, minMember: 2}]
  expect: {bound: [a1], pending: [retry0, retry1], evicted: [g0, g1]}
