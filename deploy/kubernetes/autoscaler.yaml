# Needs a custom metrics API, such as prometheus-adapter's, that sums these gauges by pod.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: loraplex
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: loraplex}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: loraplex_requests_waiting}
        target: {type: AverageValue, averageValue: "8"}
    # Replicas that keep up have no queue, and would be removed if only the queue counted.
    - type: Pods
      pods:
        metric: {name: loraplex_requests_running}
        target: {type: AverageValue, averageValue: "64"}
  behavior:
    # A replica takes minutes to start, and the queue stays long until it has.
    scaleUp:
      stabilizationWindowSeconds: 30
      policies: [{type: Pods, value: 2, periodSeconds: 180}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 180}]
