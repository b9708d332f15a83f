operator:
  # Built from the Dockerfile's `operator` target.
  image: grpojob-operator:0.1.0
  imagePullSecrets: []
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  # The restart delay after a job's second consecutive failure. It doubles with each further failure. Unset: 30.
  backoffSeconds: null

worker:
  # Built from the Dockerfile's `worker` target. The default of a job's spec.image.
  image: grpojob-worker:0.1.0

# Watch only the release's namespace, with a Role instead of a ClusterRole.
singleNamespace: false

# Pods always have the prometheus.io annotations.
monitoring:
  # podMonitor and alerts require the Prometheus operator's CRDs.
  podMonitor: false
  alerts: false
  # Install the dashboards as ConfigMaps for Grafana's sidecar.
  dashboards: false
  # Labels for all three kinds of object, such as the `release` label that kube-prometheus-stack selects by.
  labels: {}
  # The URL of a copy of docs/runbook.md, for the alerts' runbook_url annotation.
  runbookUrl: docs/runbook.md
