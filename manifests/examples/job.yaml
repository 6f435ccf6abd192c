# Both workers start together or not at all, each with half of a GPU. Put your own image in.
apiVersion: batch/v1
kind: Job
metadata:
  name: tune
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata:
      labels: {vgpu.io/gang: tune}
      annotations: {vgpu.io/gang-min: "2"}
    spec:
      restartPolicy: Never
      containers:
        - name: worker
          image: registry.example.com/train:1
          resources:
            limits:
              vgpu.io/memory-percent: 50
              vgpu.io/cores: 50
