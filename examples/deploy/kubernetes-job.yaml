# A Job whose kernels are cached, with no change to its command. See docs/guides/clusters.md.
apiVersion: batch/v1
kind: Job
metadata: {name: pretrain}
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: example.com/train:1
          command: [python, train.py]
          env:
            - {name: KERNELCACHE_AUTO, value: "1"}
            - {name: KERNELCACHE_REMOTE, value: "s3://kernels/prod"}
            - {name: KERNELCACHE_DIR, value: /kernelcache}
            - {name: KERNELCACHE_LABELS, value: "team=vision"}
          volumeMounts: [{name: kernelcache, mountPath: /kernelcache}]
      volumes: [{name: kernelcache, emptyDir: {}}]
