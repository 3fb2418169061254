apiVersion: v1
kind: Namespace
metadata:
  name: fleetprof
  labels:
    # For the agents' hostPID, host paths and capabilities.
    pod-security.kubernetes.io/enforce: privileged
