//! Pods and Jobs, with only the fields that refgate reads.
//!
//! k8s-openapi's own types would build every field. Each review, each change to an unscheduled Pod and each list of
//! Pods would pay for that.

use crate::model::wire::meta::{Lean, Meta};
use k8s_openapi::{
    Metadata, NamespaceResourceScope, Resource,
    api::{
        batch::v1::{self as batch, JobCondition},
        core::v1::{
            self as core, Affinity, ConfigMapKeySelector, ConfigMapProjection, ConfigMapVolumeSource, ContainerState,
            EnvFromSource, LocalObjectReference, PersistentVolumeClaimVolumeSource, PodCondition, PodSchedulingGate,
            SecretKeySelector, SecretProjection, SecretVolumeSource, Toleration,
        },
    },
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
};
use serde::{Deserialize, Deserializer, de::IgnoredAny};
use std::collections::BTreeMap;

/// Declares structs in which, as in the API, any field may be absent or null.
macro_rules! fields {
    ($($(#[$doc:meta])* $name:ident { $($(#[$attribute:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name {
            $($(#[$attribute])* #[serde(deserialize_with = "or_default")] pub $field: $type,)*
        }
    )*};
}

fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

fields! {
    PodSpec {
        init_containers: Vec<Container>,
        containers: Vec<Container>,
        ephemeral_containers: Vec<Container>,
        volumes: Vec<Volume>,
        image_pull_secrets: Vec<LocalObjectReference>,
        node_name: String,
        service_account_name: Option<String>,
        service_account: Option<String>,
        /// A patch has to know whether the list exists.
        scheduling_gates: Option<Vec<PodSchedulingGate>>,
        /// The Pod's gang. Kubernetes 1.35 has the second name for it.
        scheduling_group: Option<IgnoredAny>,
        workload_ref: Option<IgnoredAny>,
        node_selector: BTreeMap<String, String>,
        affinity: Option<Box<Affinity>>,
        tolerations: Vec<Toleration>,
        topology_spread_constraints: Vec<IgnoredAny>,
    }
    Container {
        name: String,
        env: Vec<Variable>,
        env_from: Vec<EnvFromSource>,
        volume_mounts: Vec<Mount>,
        volume_devices: Vec<Mount>,
        resources: Resources,
        ports: Vec<Port>,
    }
    Resources {
        requests: Option<IgnoredAny>,
    }
    Port {
        host_port: i32,
    }
    Variable {
        name: String,
        value_from: VariableSource,
    }
    VariableSource {
        secret_key_ref: Option<SecretKeySelector>,
        config_map_key_ref: Option<ConfigMapKeySelector>,
    }
    Mount {
        name: String,
        sub_path: String,
        sub_path_expr: String,
    }
    Volume {
        name: String,
        secret: Option<SecretVolumeSource>,
        config_map: Option<ConfigMapVolumeSource>,
        projected: Option<Projected>,
        persistent_volume_claim: Option<PersistentVolumeClaimVolumeSource>,
        azure_file: Option<Box<Driver>>,
        cephfs: Option<Box<Driver>>,
        cinder: Option<Box<Driver>>,
        csi: Option<Box<Driver>>,
        flex_volume: Option<Box<Driver>>,
        iscsi: Option<Box<Driver>>,
        rbd: Option<Box<Driver>>,
        #[serde(rename = "scaleIO")]
        scale_io: Option<Box<Driver>>,
        storageos: Option<Box<Driver>>,
    }
    /// Any volume whose driver reads a Secret. Each type has one of the three ways to name it.
    Driver {
        driver: String,
        secret_name: Option<String>,
        secret_ref: Option<LocalObjectReference>,
        node_publish_secret_ref: Option<LocalObjectReference>,
    }
    Projected {
        sources: Vec<Projection>,
    }
    Projection {
        secret: Option<SecretProjection>,
        config_map: Option<ConfigMapProjection>,
        service_account_token: Option<File>,
        cluster_trust_bundle: Option<File>,
        pod_certificate: Option<PodCertificate>,
        #[serde(rename = "downwardAPI")]
        downward_api: Files,
    }
    PodCertificate {
        credential_bundle_path: String,
        key_path: String,
        certificate_chain_path: String,
    }
    Files {
        items: Vec<File>,
    }
    File {
        path: String,
    }
    PodStatus {
        phase: String,
        conditions: Vec<PodCondition>,
        init_container_statuses: Vec<ContainerStatus>,
        container_statuses: Vec<ContainerStatus>,
        ephemeral_container_statuses: Vec<ContainerStatus>,
    }
    ContainerStatus {
        name: String,
        state: ContainerState,
        last_state: ContainerState,
    }
    JobSpec {
        suspend: bool,
        managed_by: Option<String>,
        template: PodTemplate,
    }
    /// A CronJob has the second, and the other workloads the first.
    WorkloadSpec {
        template: PodTemplate,
        job_template: Option<JobTemplate>,
    }
    JobTemplate {
        metadata: Option<Lean>,
        spec: JobSpec,
    }
    PodTemplate {
        metadata: Option<Lean>,
        spec: Option<Box<PodSpec>>,
    }
    JobStatus {
        conditions: Vec<JobCondition>,
        start_time: Option<Time>,
    }
}

/// A stored object. kube can watch it, as it would the full type.
#[derive(Clone, Debug, Deserialize)]
pub struct WithStatus<Spec, Status> {
    #[serde(with = "Meta")]
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: Spec,
    #[serde(default)]
    pub status: Status,
}

pub type Pod = WithStatus<PodSpec, PodStatus>;
pub type Job = WithStatus<JobSpec, JobStatus>;

macro_rules! resource {
    ($lean:ty, $full:ty) => {
        impl Resource for $lean {
            const API_VERSION: &str = <$full>::API_VERSION;
            const GROUP: &str = <$full>::GROUP;
            const KIND: &str = <$full>::KIND;
            const VERSION: &str = <$full>::VERSION;
            const URL_PATH_SEGMENT: &str = <$full>::URL_PATH_SEGMENT;
            type Scope = NamespaceResourceScope;
        }

        impl Metadata for $lean {
            type Ty = ObjectMeta;

            fn metadata(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}

resource!(Pod, core::Pod);
resource!(Job, batch::Job);

impl PodSpec {
    pub fn node(&self) -> Option<&str> {
        Some(self.node_name.as_str()).filter(|node| !node.is_empty())
    }
}

impl PodStatus {
    pub fn containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        self.init_container_statuses.iter().chain(&self.container_statuses)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::from;
    use serde::{Serialize, de::DeserializeOwned};
    use serde_json::{Value, json};
    use std::fmt::Debug;

    /// Makes each `"?"` a text of its own, and returns how many there are.
    fn number(value: &mut Value, mut count: usize) -> usize {
        match value {
            Value::Object(map) => count = map.values_mut().fold(count, |count, value| number(value, count)),
            Value::Array(items) => count = items.iter_mut().fold(count, |count, value| number(value, count)),
            _ if *value == "?" => (*value, count) = (json!(format!("<{count}>")), count + 1),
            _ => {}
        }
        count
    }

    /// Every name in `object` is the API's own, and every `"?"` in it is read.
    fn reads_all<Ours: DeserializeOwned + Debug, Whole: DeserializeOwned + Serialize>(mut object: Value) -> Ours {
        let count = number(&mut object, 0);
        let lean: Ours = from(object.clone());
        for read in [format!("{lean:?}"), json!(from::<Whole>(object.clone())).to_string()] {
            let lost = (0..count).find(|index| !read.contains(&format!("<{index}>")));
            assert_eq!(lost, None, "of {object}");
        }
        lean
    }

    #[test]
    fn a_pods_fields_have_the_names_that_the_api_gives_them() {
        let (named, file, key) = (json!({"name": "?"}), json!({"path": "?"}), json!({"name": "?", "key": "?"}));
        let container = json!({
            "name": "?",
            "env": [{"name": "?", "valueFrom": {"secretKeyRef": key, "configMapKeyRef": key}}],
            "envFrom": [{"secretRef": named}],
            "volumeMounts": [{"name": "?", "subPath": "?", "subPathExpr": "?"}],
            "volumeDevices": [named],
        });
        let source = json!({
            "secret": named, "configMap": named, "serviceAccountToken": file, "clusterTrustBundle": file,
            "downwardAPI": {"items": [file]},
        });
        let mut volume = json!({
            "name": "?", "secret": {"secretName": "?"}, "configMap": named, "projected": {"sources": [source]},
            "persistentVolumeClaim": {"claimName": "?"}, "azureFile": {"secretName": "?"},
            "csi": {"driver": "?", "nodePublishSecretRef": named},
        });
        for driver in ["cephfs", "cinder", "flexVolume", "iscsi", "rbd", "scaleIO", "storageos"] {
            volume[driver] = json!({"secretRef": named});
        }
        let terms = json!({"nodeSelectorTerms": [{"matchFields": [{"key": "?"}]}]});
        let status =
            json!({"name": "?", "state": {"waiting": {"reason": "?"}}, "lastState": {"terminated": {"reason": "?"}}});
        let time = "2026-01-01T00:00:00Z";
        let pod = reads_all::<Pod, core::Pod>(json!({
            "metadata": {
                "name": "?", "generateName": "?", "namespace": "?", "uid": "?", "resourceVersion": "?",
                "labels": {"a": "?"}, "annotations": {"a": "?"}, "ownerReferences": [named],
                "creationTimestamp": time, "deletionTimestamp": time, "deletionGracePeriodSeconds": 0,
                "managedFields": [{"manager": "?", "fieldsV1": {}}],
            },
            "spec": {
                "initContainers": [container], "containers": [container], "volumes": [volume], "imagePullSecrets": [named],
                "nodeName": "?", "serviceAccountName": "?", "serviceAccount": "?", "schedulingGates": [named],
                "nodeSelector": {"a": "?"}, "tolerations": [{"key": "?"}],
                "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}},
            },
            "status": {
                "phase": "?", "conditions": [{"type": "?"}], "initContainerStatuses": [status], "containerStatuses": [status],
            },
        }));
        let meta = pod.metadata;
        assert!(meta.creation_timestamp.is_some() && meta.deletion_timestamp.is_some());
        assert_eq!((meta.deletion_grace_period_seconds, &meta.managed_fields.unwrap()[0].fields_v1), (Some(0), &None));
    }

    #[test]
    fn a_jobs_fields_have_the_names_that_the_api_gives_them() {
        let template =
            json!({"metadata": {"name": "?", "managedFields": [{"fieldsV1": {}}]}, "spec": {"nodeName": "?"}});
        let job = reads_all::<Job, batch::Job>(json!({
            "metadata": {},
            "spec": {"suspend": true, "managedBy": "?", "template": template},
            "status": {"conditions": [{"type": "?"}], "startTime": "2026-01-01T00:00:00Z"},
        }));
        assert!(job.spec.suspend && job.status.start_time.is_some());
        assert_eq!(job.spec.template.metadata.unwrap().0.managed_fields.unwrap()[0].fields_v1, None);
    }

    #[test]
    fn null_is_the_same_as_absent() {
        let nulls =
            json!({"containers": [{"name": null, "env": [{"valueFrom": null}]}], "volumes": null, "nodeName": null});
        let absent = json!({"containers": [{"env": [{}]}]});
        assert_eq!(format!("{:?}", from::<PodSpec>(nulls)), format!("{:?}", from::<PodSpec>(absent)));
    }
}
