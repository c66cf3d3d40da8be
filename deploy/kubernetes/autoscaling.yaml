# KEDA asks for as many replicas as the more demanding trigger needs. The queue adds replicas. It is empty
# whenever there are enough of them, so the second trigger keeps those that are busy.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: tokamak
spec:
  scaleTargetRef: {name: tokamak}
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp: # a replica takes a while to load; the queue goes on growing until then
          policies:
            - {type: Pods, value: 2, periodSeconds: 60}
        scaleDown:
          stabilizationWindowSeconds: 600
  triggers:
    - type: prometheus
      name: waiting
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090 # yours
        query: sum(avg_over_time(vllm:num_requests_waiting{namespace="tokamak"}[30s]))
        threshold: "4" # for each replica
    - type: prometheus
      name: running
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(avg_over_time(vllm:num_requests_running{namespace="tokamak"}[1m]))
        threshold: "96" # what `tokamak bench --sweep` finds that one replica holds
