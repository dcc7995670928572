# Pushes the CPU profile of each node to Pyroscope. The image needs only the rtop of `make dist`, and
# for HTTPS the certificates in /etc/ssl.
#
# The tests run `rtop --all` with these capabilities. This file has not been tried on a cluster.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rtop
spec:
  selector:
    matchLabels: {app: rtop}
  template:
    metadata:
      labels: {app: rtop}
    spec:
      hostPID: true
      automountServiceAccountToken: false
      containers:
        - name: rtop
          image: rtop # Build and name your own.
          command: [/rtop, --all, --push, "http://pyroscope:4040", --label, "hostname=$(NODE)"]
          env:
            - {name: XDG_STATE_HOME, value: /state}
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: RTOP_PUSH_CREDENTIALS
              valueFrom: {secretKeyRef: {name: rtop, key: credentials, optional: true}}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            # The usual profiles forbid perf events, and reading the processes of other containers.
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
            capabilities:
              drop: [ALL]
              # To sample; to read mappings and binaries; to name the kernel's functions; for the rings.
              add: [PERFMON, SYS_PTRACE, DAC_READ_SEARCH, SYSLOG, IPC_LOCK]
          resources:
            requests: {cpu: 20m, memory: 128Mi}
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
      volumes:
        - {name: state, emptyDir: {}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup}}
