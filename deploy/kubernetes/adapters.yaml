# One folder of adapters for every replica, so the storage class must offer ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: loraplex-adapters
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
