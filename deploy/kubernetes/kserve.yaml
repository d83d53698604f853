# In place of deployment.yaml, whose comments give the reasons for what the two share.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: loraplex
spec:
  annotations:
    prometheus.kserve.io/port: "9000"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - {name: huggingface, autoSelect: false} # Loraplex serves only some of its families
  containers:
    - name: kserve-container
      image: registry.example.com/loraplex:0.1.0
      args:
        - loraplex
        - serve
        - /mnt/models # where KServe puts the storageUri
        - --name={{.Name}}
        - --adapters=/adapters
        - --host=0.0.0.0
        - --triton-host=127.0.0.1
        - --drain-seconds=25
      envFrom:
        - secretRef: {name: loraplex-keys}
      ports:
        - {containerPort: 9000, protocol: TCP}
      resources:
        requests: {cpu: "4", memory: 16Gi}
        limits: {cpu: "4", memory: 16Gi}
      startupProbe:
        httpGet: {path: /health, port: 9000}
        periodSeconds: 5
        timeoutSeconds: 6
        failureThreshold: 360
      readinessProbe:
        httpGet: {path: /health, port: 9000}
        periodSeconds: 5
        timeoutSeconds: 6
        failureThreshold: 2
      lifecycle:
        preStop:
          exec: {command: [sleep, "5"]}
      volumeMounts:
        - {name: adapters, mountPath: /adapters}
        - {name: shm, mountPath: /dev/shm}
  volumes:
    - name: adapters
      persistentVolumeClaim: {claimName: loraplex-adapters}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: smollm2
  annotations:
    # A plain Deployment, since Knative restricts volumes and pod fields.
    serving.kserve.io/deploymentMode: Standard
spec:
  predictor:
    # A ServingRuntime has no place for these two.
    terminationGracePeriodSeconds: 60
    shareProcessNamespace: true
    model:
      runtime: loraplex
      modelFormat: {name: huggingface}
      storageUri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
      resources:
        requests: {cpu: "4", memory: 16Gi}
        limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
