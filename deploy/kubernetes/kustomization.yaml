apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: fleetprof
resources: [namespace.yaml, coordinator.yaml, agent.yaml]

# Set these to where you pushed the image.
images:
  - name: localhost/fleetprof
    newName: localhost/fleetprof
    newTag: latest

# A change to either file gives its ConfigMap a new name, which restarts the pods that use it.
configMapGenerator:
  - name: coordinator-config
    files: [coordinator.toml]
  - name: agent-config
    files: [agent.toml]
