# One pod with 8 GPUs. Set the image, the volume's claim and the arguments, and then: kubectl apply -f docker/job.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: pmtl-stage
spec:
  backoffLimit: 3
  podFailurePolicy:
    rules:
      # An evicted pod starts again as often as it takes, and goes on from its checkpoint.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      # Bad input does not get better.
      - action: FailJob
        onExitCodes: {containerName: pmtl-stage, operator: In, values: [2]}
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: pmtl-stage
          image: pmtl-stage
          args: [run, --data, catalog.csv, --out, runs/first, --devices, "8"]
          env:
            - name: WANDB_API_KEY  # read only with --wandb
              valueFrom:
                secretKeyRef: {name: wandb, key: api-key, optional: true}
          resources:
            requests: {cpu: 32, memory: 128Gi}
            limits: {nvidia.com/gpu: 8}
          securityContext: {allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: work, mountPath: /work}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: work
          persistentVolumeClaim: {claimName: pmtl-stage}
        # NCCL and the loaders need more than the default 64 MB.
        - name: shared-memory
          emptyDir: {medium: Memory}
