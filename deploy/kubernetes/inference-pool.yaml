# The Deployment's pods, as a backend for an HTTPRoute. The endpoint picker is installed separately.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: loraplex
spec:
  selector:
    matchLabels: {app: loraplex}
  targetPorts:
    - number: 9000
  endpointPickerRef:
    name: loraplex-epp
    port: {number: 9002}
    failureMode: FailOpen # any replica can serve any adapter
