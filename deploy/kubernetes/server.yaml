# The replicas, one GPU each. The optional Secret `tokamak` may hold HF_TOKEN and TOKAMAK_API_KEY.
apiVersion: v1
kind: Namespace
metadata:
  name: tokamak
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokamak
spec:
  selector:
    matchLabels: {app: tokamak}
  progressDeadlineSeconds: 3600
  strategy: # the default rounds down to 0 below four replicas, so an update would wait for a spare GPU
    rollingUpdate: {maxUnavailable: 1}
  template:
    metadata:
      labels: {app: tokamak}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # the Service would otherwise set TOKAMAK_PORT
      terminationGracePeriodSeconds: 135 # the pause below, then shutdown-timeout
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: tokamak
          image: tokamak
          args: [serve, --config, /etc/tokamak/config.yaml]
          envFrom:
            - secretRef: {name: tokamak, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          startupProbe: # an hour for the download
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 1800
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # gateways must learn that the pod is terminating before it begins to reject requests
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/tokamak, readOnly: true}
            - {name: models, mountPath: /models}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: config
          configMap: {name: tokamak}
        - name: models # with a ReadWriteMany claim here, new replicas need no download
          emptyDir: {}
        - name: shm # NCCL needs 33 MiB for each rank, and the default is 64 MiB
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: tokamak
spec:
  selector: {app: tokamak}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokamak
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: tokamak}
