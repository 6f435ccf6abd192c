# Needs Kubeflow's MPI operator, with its own gang scheduling off. vgpu demo does not have it.
# The launcher and both workers start together or not at all. Put your own image and program in.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: train
spec:
  slotsPerWorker: 2
  runPolicy: {cleanPodPolicy: Running}
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        metadata: &gang
          labels: {vgpu.io/gang: train}
          annotations: {vgpu.io/gang-min: "3"}
        spec:
          containers:
            - name: launcher
              image: registry.example.com/train:1
              command: [mpirun, -np, "4", python, train.py]
    Worker:
      replicas: 2
      template:
        metadata: *gang
        spec:
          containers:
            - name: worker
              image: registry.example.com/train:1
              resources:
                limits:
                  vgpu.io/gpu: 2
