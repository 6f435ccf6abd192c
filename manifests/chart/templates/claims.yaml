{{- if and (semverCompare ">=1.34.0-0" .Capabilities.KubeVersion.Version) (.Capabilities.APIVersions.Has "resource.k8s.io/v1") }}
# No ResourceSlice has these devices, so kube-scheduler can never hand one out.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.vgpu.io
spec:
  selectors:
    - cel: {expression: device.driver == 'gpu.vgpu.io'}
{{- end }}
