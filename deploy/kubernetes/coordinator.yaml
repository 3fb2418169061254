apiVersion: v1
kind: Service
metadata:
  name: coordinator
spec:
  selector: {app.kubernetes.io/name: fleetprof, app.kubernetes.io/component: coordinator}
  ports:
    - {name: quic, protocol: UDP, port: 7411, targetPort: quic}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: coordinator
spec:
  # There is one coordinator. A second would be another fleet, with other keys.
  replicas: 1
  serviceName: coordinator
  selector:
    matchLabels: {app.kubernetes.io/name: fleetprof, app.kubernetes.io/component: coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fleetprof, app.kubernetes.io/component: coordinator}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7412"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector: {kubernetes.io/os: linux}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coordinator
          image: localhost/fleetprof
          imagePullPolicy: IfNotPresent
          command: [fleetprof, serve, --config, /etc/fleetprof/coordinator.toml]
          env:
            - {name: FLEETPROF_TICKET, value: /var/lib/fleetprof/operator.ticket}
          ports:
            - {name: quic, protocol: UDP, containerPort: 7411}
            - {name: metrics, protocol: TCP, containerPort: 7412}
          # A start replays the raw logs of unfinished recordings.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/fleetprof}
            - {name: config, mountPath: /etc/fleetprof, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: coordinator-config}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
