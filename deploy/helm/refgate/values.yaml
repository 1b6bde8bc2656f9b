# Every replica serves the webhook and can release any Pod.
replicaCount: 2

image:
  # Build it from the Dockerfile. Every container of the chart uses this one image.
  repository: refgate
  # Empty means the chart's appVersion.
  tag: ""
  # sha256:..., used instead of the tag.
  digest: ""
  # Always, IfNotPresent or Never.
  pullPolicy: IfNotPresent
# For a private registry: [{name: NAME}].
imagePullSecrets: []

gate:
  # Default for refgate.dev/timeout.
  timeout: 10m
  # Default for refgate.dev/on-timeout: safe, hold or release.
  onTimeout: safe
  # How long to wait for what may be missing by design.
  gracePeriod: 10s
  # Default for refgate.dev/job-hold: pods or suspend.
  jobHold: pods
  # Nodes that hold the old copy of a re-created immutable object: avoid, steer, warn or off. Where only such nodes fit,
  # avoid holds the Pod, and steer leaves it unschedulable for an autoscaler to add a node.
  staleNodes: avoid
  # A label with a different value on each node. Pods are then steered by it, and not by name, which Karpenter needs.
  nodeLabel: ""

rbac:
  # The only namespaces that refgate has access to, and gates. They must exist. Empty means the whole cluster.
  namespaces: []

fallbackPolicy:
  # While no replica answers, have the API server gate Pods that have references. They then wait until a replica is
  # back, where otherwise they would go unchecked. It needs the MutatingAdmissionPolicy API.
  enabled: false

rollouts:
  # Wait for the controller that writes a Secret or ConfigMap to sync a change.
  waitForProducers: true
  # How long after its latest write an installer may still be sending the rest. 0 turns that wait off.
  settle: 4s
  # How long to wait for a producer that Helm's release record shows is about to change. 0 never reads the record.
  helmLookAhead: 30s
  # Field managers whose Jobs and Pods come from manifests, though they create them and do not apply them.
  installers: []

# More kinds of producer, beside those in files/producers.yaml: {PLURAL.GROUP: {}}, or false to turn a built-in one off.
# refgate may then read them, and refgate.dev/wait-for may name them. docs/producers.md has the fields.
producers: {}

waitFor:
  # What refgate.dev/wait-for may name beside Secrets and ConfigMaps, as PLURAL.GROUP, or cluster:PLURAL.GROUP for a
  # resource without a namespace. Anyone who can create a Pod can then learn these objects' conditions.
  resources:
    - jobs.batch
    - deployments.apps
    - statefulsets.apps
    - externalsecrets.external-secrets.io
    - sealedsecrets.bitnami.com
    - vaultstaticsecrets.secrets.hashicorp.com
    - vaultdynamicsecrets.secrets.hashicorp.com
    - vaultpkisecrets.secrets.hashicorp.com
    - certificates.cert-manager.io
    - onepassworditems.onepassword.com
    - infisicalsecrets.secrets.infisical.com
    - infisicalstaticsecrets.secrets.infisical.com
    - dopplersecrets.secrets.doppler.com
    - sopssecrets.isindir.github.com
    - azurekeyvaultsecrets.spv.no

webhook:
  # Ignore admits Pods unchecked while refgate is down. Fail refuses them, in opted-in namespaces only.
  failurePolicy: Ignore
  # How long the API server waits for refgate.
  timeoutSeconds: 3
  # How long the webhook may spend confirming; keep it well below the timeout. With 0 it gates every Pod that has a
  # reference, and never calls the API.
  budget: 250ms
  # The container's port. A private GKE cluster lets its control plane reach only 443 and 10250.
  port: 9443
  # For the MutatingWebhookConfiguration. On AKS, set admissions.enforcer/disabled: "true".
  annotations: {}
  # Namespaces to leave out of the webhooks' selectors, beside kube-system and refgate's own. GKE Autopilot adds some.
  excludedNamespaces: []
  # Have kubectl warn when a Deployment, StatefulSet, DaemonSet or CronJob names something that does not exist.
  warnOnWorkloads: true

tls:
  # Who makes the serving certificate: refgate, certManager, or secret (you do).
  source: refgate
  # How long a certificate from refgate or cert-manager lasts. It is renewed after two thirds of that.
  lifetime: 2160h
  # With source secret: a kubernetes.io/tls Secret in the release's namespace, for FULLNAME.NAMESPACE.svc.
  secretName: ""
  # The CA as PEM. Needed only where the Secret has no ca.crt. With it, refgate leaves the caBundle to Helm.
  caBundle: ""
  # With source certManager: {name: NAME, kind: ClusterIssuer}. Empty makes a self-signed Issuer.
  issuerRef: {}

log:
  # error, warn, info, debug or trace.
  level: info
  # text or json.
  format: text

metrics:
  # The container's port for /metrics, /livez and /readyz.
  port: 8080
  serviceMonitor:
    # Needs the Prometheus Operator.
    enabled: false
    # How often to scrape.
    interval: 30s
    # Labels by which your Prometheus selects it.
    labels: {}
  prometheusRule:
    # The alerts in files/alerts.yaml. Needs the Prometheus Operator.
    enabled: false
    # Labels by which your Prometheus selects it.
    labels: {}
  dashboard:
    # A ConfigMap that holds files/dashboard.json.
    enabled: false
    # Labels by which Grafana's sidecar selects it.
    labels: {grafana_dashboard: "1"}

admissionPolicy:
  # A ValidatingAdmissionPolicy that limits what refgate's ServiceAccount may change. SECURITY.md has its rules.
  enabled: true
  # Labels and annotations that the policy lets change on any Pod, Job or template of a held Job. It takes another
  # webhook's change for refgate's, so list a key here if it refuses one. Most such changes need no entry.
  toleratedKeys: []

flowSchema:
  # A priority level of its own, so that refgate's reads never queue behind the creations that wait for them.
  enabled: true
  # Its share of each API server's concurrency. Kubernetes's own levels have 245 in all.
  shares: 30
  # How much of that others may use while refgate does not. A seat that was lent can take 10 s to come back.
  lendablePercent: 50

hooks:
  # The Jobs that release what is held, at an uninstall and when a namespace leaves rbac.namespaces.
  uninstall: true
  # What helm test runs.
  test: true

openshift:
  # SecurityContextConstraints that refgate may use, such as anyuid. OpenShift judges a Pod again when refgate releases
  # it, so list those that Pods have from their creators and not from their ServiceAccounts.
  useSCCs: []

networkPolicy:
  # Limits who can connect to refgate. It does not limit where refgate can connect.
  enabled: false
  # Peers that may call the webhook: the API servers, or their proxy. Empty means everyone.
  webhookFrom: []
  # Peers that may read the metrics. Empty means everyone.
  metricsFrom: []

podDisruptionBudget:
  # Keeps a drain from evicting every replica at once.
  enabled: true
  # A number or a percentage.
  maxUnavailable: 1

# An existing PriorityClass. Empty makes one that is above every other workload's, and below the system's.
priorityClassName: ""
# Needed where the control plane cannot reach Pod addresses, as on EKS with an overlay network.
hostNetwork: false
# docs/performance.md has the measurements behind these.
resources:
  requests: {cpu: 100m, memory: 48Mi}
  limits: {memory: 384Mi}
# For every Pod of the chart.
nodeSelector: {kubernetes.io/os: linux}
# For every Pod of the chart.
tolerations: []
# For the replicas.
affinity: {}
# For the replicas. Empty spreads them over nodes and zones where possible.
topologySpreadConstraints: []
# Empty replaces one replica at a time, starting the new one first unless hostNetwork is set.
strategy: {}
# For every Pod of the chart.
podAnnotations: {}
# For every Pod of the chart.
podLabels: {}
# No UID is set: the image's user is numeric, and OpenShift assigns its own.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
# For every container of the chart.
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
# More flags for refgate serve.
extraArgs: []
# More environment variables for every container of the chart.
extraEnv: []
# Labels for every object of the chart.
commonLabels: {}
# The name of the chart's objects. Empty derives it from the release's name.
fullnameOverride: ""
