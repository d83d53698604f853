apiVersion: apps/v1
kind: Deployment
metadata:
  name: loraplex
spec:
  # No `replicas`, or each apply would undo the autoscaler's work.
  progressDeadlineSeconds: 2400 # past the startup probe's limit
  selector:
    matchLabels: {app: loraplex}
  template:
    metadata:
      labels: {app: loraplex}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9000"
        prometheus.io/path: /metrics
    spec:
      terminationGracePeriodSeconds: 60 # the preStop wait, the drain, and stopping Triton
      shareProcessNamespace: true # so that the pod's own init reaps what a dead Triton leaves
      containers:
        - name: loraplex
          image: registry.example.com/loraplex:0.1.0
          # Not `command`, which would skip the base image's entrypoint.
          args:
            - loraplex
            - serve
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --adapters=/adapters
            - --host=0.0.0.0
            - --triton-host=127.0.0.1 # Triton's ports have no authentication
            - --drain-seconds=25
          envFrom:
            # LORAPLEX_API_KEY, LORAPLEX_ADMIN_KEY and HF_TOKEN, each if wanted.
            - secretRef: {name: loraplex-keys}
          ports:
            - {name: http, containerPort: 9000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"} # which `serve` sizes itself by
          # No liveness probe: `serve` restarts a dead engine, and exits if that keeps failing.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 6 # the gateway waits 5 s for Triton
            failureThreshold: 360 # half an hour to download, load and compile
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 6
            failureThreshold: 2
          lifecycle:
            # SIGTERM closes the port at once, so routers must first hear that the pod is leaving.
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: adapters, mountPath: /adapters}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: adapters
          persistentVolumeClaim: {claimName: loraplex-adapters}
        - name: shm # Triton's Python backend needs more than a container's 64 MiB
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: loraplex
spec:
  selector: {app: loraplex}
  ports:
    - {name: http, port: 9000, targetPort: http}
