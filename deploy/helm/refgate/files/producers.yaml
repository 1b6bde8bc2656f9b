# The built-in producers, in the form of the chart's value `producers`. docs/producers.md explains each field.
# The chart derives its RBAC from the names, and the binary has this file built in.

externalsecrets.external-secrets.io:
  kind: ExternalSecret
  secret: "has(self.spec.?target.manifest) ? '' : self.spec.?target.name.orValue('') == '' ? self.metadata.name : self.spec.target.name"
  configMap: "self.spec.target.manifest.kind == 'ConfigMap' ? self.spec.target.?name.orValue(self.metadata.name) : ''"
  # In the last two cases the number in its status stays behind for good.
  skip: >-
    self.spec.target.creationPolicy == 'None' || target.exists && (
      self.spec.target.immutable == true || has(self.status.syncedResourceVersion) && (
        self.spec.refreshPolicy == 'CreatedOnce' ||
        self.spec.?refreshPolicy.orValue('Periodic') == 'Periodic' &&
          self.spec.refreshInterval.startsWith('0') && !self.spec.refreshInterval.matches('[1-9]')))
  # It found no Secret to merge into. One that has appeared since is merged only at the next refresh.
  unsure: target.exists && conditions.Ready.reason == 'SecretMissing'
  # This is GENERATION-HASH, and only a success writes it. Ready stays True after a change of the spec.
  synced: self.status.syncedResourceVersion != '' && int(self.status.syncedResourceVersion.split('-')[0]) >= generation
  failed: conditions.Ready.status == 'False'
  refreshed: self.status.refreshTime
  creates: "!(self.spec.?target.creationPolicy.orValue('') in ['None', 'Merge'])"
  # A template's keys take the place of the fetched ones, unless it asks for both. A key may itself be a template.
  keys: >-
    self.spec.?target.creationPolicy.orValue('') == 'None' ? [] :
    size(self.spec.?dataFrom.orValue([])) + size(self.spec.?target.template.templateFrom.orValue([])) > 0 ||
      has(self.spec.?target.manifest) ? null :
    cel.bind(templated, self.spec.?target.template.data.orValue({}).map(key, key),
      size(templated) == 0 ? (size(self.spec.data) == 0 ? null : self.spec.data.map(entry, entry.secretKey)) :
      templated.exists(key, key.contains('{{')) ? null :
      self.spec.target.template.?mergePolicy.orValue('') != 'Merge' ? templated :
      templated + self.spec.?data.orValue([]).map(entry, entry.secretKey))

# It writes an ExternalSecret, which is waited for in its turn. Its status has no generation.
cluster:clusterexternalsecrets.external-secrets.io:
  kind: ClusterExternalSecret
  secret: >-
    has(self.spec.externalSecretSpec.?target.manifest) ? '' :
    self.spec.externalSecretSpec.?target.name.orValue(self.spec.?externalSecretName.orValue(self.metadata.name))
  skip: >-
    !(self.spec.?namespaceSelectors.orValue([]) + [?self.spec.?namespaceSelector]).exists(selector, selects(selector)) &&
    !(ns in self.spec.?namespaces.orValue([]))
  # The copy may be spelt differently, and then it has to have been written since the change.
  unsure: >-
    !has(child.spec) ||
    self.metadata.annotations[?'external-secrets.io/force-sync'] != child.metadata.annotations[?'external-secrets.io/force-sync'] ||
    !target.written && cel.bind(meant, self.spec.externalSecretSpec,
      ['data', 'dataFrom', 'secretStoreRef'].exists(field, meant[?field] != child.spec[?field]) ||
      meant.?target.template != child.spec.?target.template ||
      self.spec.?externalSecretMetadata.annotations.orValue({}).exists(key,
        child.metadata.annotations[?key] != self.spec.externalSecretMetadata.annotations[?key]))
  synced: has(child.metadata.generation)

sealedsecrets.bitnami.com:
  kind: SealedSecret
  secret: self.metadata.name
  condition: Synced
  # The first releases sealed the whole Secret, keys and all, into `data`.
  keys: >-
    has(self.spec.data) ? null :
    self.spec.encryptedData.map(key, key) + self.spec.?template.data.orValue({}).map(key, key)

# lastGeneration advances on a failure too. Only the Secret shows that what failed was a later refresh.
vaultstaticsecrets.secrets.hashicorp.com: &vault
  kind: VaultStaticSecret
  secret: self.spec.destination.name
  skip: "!self.spec.?destination.create.orValue(false) && !target.exists"
  synced: self.status.lastGeneration >= generation && (target.written || conditions.?Healthy.status.orValue('') != 'False')
  failed: self.status.lastGeneration >= generation
  creates: self.spec.destination.create

vaultdynamicsecrets.secrets.hashicorp.com:
  <<: *vault
  kind: VaultDynamicSecret

vaultpkisecrets.secrets.hashicorp.com:
  <<: *vault
  kind: VaultPKISecret
  synced: >-
    self.status.lastGeneration >= generation &&
    (target.written || self.status.valid && conditions.?Healthy.status.orValue('') != 'False')

certificates.cert-manager.io:
  kind: Certificate
  secret: self.spec.secretName
  # A temporary certificate exists so that Pods can start, and they may be the ones that answer the ACME challenge.
  skip: >-
    target.taken ||
    self.metadata.annotations['cert-manager.io/issue-temporary-certificate'] == 'true' && 'tls.crt' in target.keys
  # Ready does not cover the further formats, which are written a moment later.
  unsure: >-
    target.exists && current.Ready.status == 'True' && (
      self.spec.keystores.jks.create && !('keystore.jks' in target.keys) ||
      self.spec.keystores.pkcs12.create && !('keystore.p12' in target.keys) ||
      self.spec.additionalOutputFormats.exists(format,
        !({'DER': 'key.der', 'CombinedPEM': 'tls-combined.pem'}[format.type] in target.keys)))
  # No release causes those two reasons. Issuing is not looked at, because a renewal sets it too.
  synced: current.Ready.status == 'True' || current.Ready.reason in ['Expired', 'WindowError']
  failed: current.Issuing.status == 'False' && has(self.status.lastFailureTime)
  # Only some issuers give a ca.crt, and the Certificate does not show whether its own does.
  keys: >-
    ['tls.crt', 'tls.key', 'ca.crt'] +
    (self.spec.?keystores.jks.create.orValue(false) ? ['keystore.jks', 'truststore.jks'] : []) +
    (self.spec.?keystores.pkcs12.create.orValue(false) ? ['keystore.p12', 'truststore.p12'] : []) +
    self.spec.?additionalOutputFormats.orValue([]).map(format,
      {'DER': 'key.der', 'CombinedPEM': 'tls-combined.pem'}[format.type])

cluster:bundles.trust.cert-manager.io:
  kind: Bundle
  secret: "has(self.spec.target.secret) ? self.metadata.name : ''"
  configMap: "has(self.spec.target.configMap) ? self.metadata.name : ''"
  # A Bundle that has become a ClusterBundle never reports Synced again.
  skip: >-
    conditions.Deprecated.status == 'True' || conditions.Migrated.status == 'True' ||
    !selects(self.spec.target.namespaceSelector)
  synced: current.Synced.status == 'True'
  failed: current.Synced.status == 'False'
  keys: >-
    self.spec.target.?additionalFormats.orValue({}).map(format, self.spec.target.additionalFormats[format].key) +
    [target.kind == 'Secret' ? self.spec.target.secret.key : self.spec.target.configMap.key]

onepassworditems.onepassword.com:
  kind: OnePasswordItem
  secret: self.metadata.name

# These and Doppler's can write to another namespace, where refgate does not follow them.
infisicalsecrets.secrets.infisical.com:
  kind: InfisicalSecret
  secret: >-
    (self.spec.?managedKubeSecretReferences.orValue([]) + [?self.spec.?managedSecretReference])
      .filter(it, it.?secretNamespace.orValue('') == ns).map(it, it.secretName)
  configMap: self.spec.managedKubeConfigMapReferences.filter(it, it.configMapNamespace == ns).map(it, it.configMapName)
  condition: secrets.infisical.com/ReadyToSyncSecrets

infisicalstaticsecrets.secrets.infisical.com:
  kind: InfisicalStaticSecret
  secret: self.spec.targets.filter(it, it.kind == 'Secret' && it.namespace == ns).map(it, it.name)
  configMap: self.spec.targets.filter(it, it.kind == 'ConfigMap' && it.namespace == ns).map(it, it.name)
  # Only the target shows that what failed was a later refresh.
  synced: current['secrets.infisical.com/LastReconcileStatus'].status == 'True' || size(current) > 0 && target.written
  failed: current['secrets.infisical.com/LastReconcileStatus'].status == 'False'

dopplersecrets.secrets.doppler.com:
  kind: DopplerSecret
  secret: "self.spec.managedSecret.?namespace.orValue('') in ['', ns] ? self.spec.managedSecret.name : ''"
  condition: secrets.doppler.com/SecretSyncReady

# The names in its spec are usually encrypted, so its Secrets are found by their owner.
sopssecrets.isindir.github.com:
  kind: SopsSecret
  skip: self.spec.suspend
  synced: self.status.message == 'Healthy'
  failed: self.status.message.lowerAscii().endsWith('error')

# It writes its status at each poll of the vault that succeeds, and never reports a failure.
azurekeyvaultsecrets.spv.no:
  kind: AzureKeyVaultSecret
  secret: self.spec.output.secret.name
  configMap: self.spec.output.configMap.name
  synced: has(self.status.lastAzureUpdate)
