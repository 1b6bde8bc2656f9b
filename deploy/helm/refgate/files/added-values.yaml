# The defaults of the values that chart 0.1.0 did not have, for helm upgrade --reuse-values.
#
# To add a value, document it in values.yaml, describe it in values.schema.json without making it required, and repeat
# its default here under the same path. Templates then read it from .Values like any other. Entries stay for good.
#
# Helm drops a key that is set to null, so for a value in this file null means its default. The values of 0.1.0 are not
# here, so that null still removes one, as in resources.limits.memory. For the same reason, give a free-form map an
# empty default: nobody could remove a key that is listed here.
rollouts:
  waitForProducers: true
  settle: 4s
  helmLookAhead: 30s
  installers: []

producers: {}

waitFor:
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

gate:
  nodeLabel: ""
rbac:
  namespaces: []
fallbackPolicy:
  enabled: false
webhook:
  excludedNamespaces: []
  warnOnWorkloads: true
flowSchema:
  lendablePercent: 50
hooks:
  uninstall: true
  test: true
openshift:
  useSCCs: []
