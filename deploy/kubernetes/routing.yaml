# Requests enter by a Gateway, which asks the endpoint picker (picker.yaml) for a replica.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: tokamak
spec:
  selector:
    matchLabels: {app: tokamak}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: tokamak-picker
    port: {number: 9002}
    failureMode: FailOpen
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: tokamak
spec:
  parentRefs:
    - name: inference-gateway # yours
  rules:
    - matches: # not /metrics, which needs no key
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: tokamak}
      timeouts: {request: 1h}
