//! The AdmissionReview wire format, with only the fields that refgate needs.

use super::limits;
use crate::model::{facts::Unparseable, subject::Workload, text};
use base64::{Engine, prelude::BASE64_STANDARD};
use json_patch::Patch;
use k8s_openapi::{
    api::{batch::v1::JobSpec, core::v1::PodSpec},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use std::collections::BTreeMap;

/// Once all warnings together pass 4096 characters, the API server cuts each to 256 and drops some.
const WARNING_BYTES: usize = 3500;

/// Enough of a review to answer it.
pub struct Review<'a> {
    pub uid: String,
    request: Result<Request<'a>, String>,
}

pub struct Creation {
    pub namespace: String,
    pub dry_run: bool,
    pub meta: Option<ObjectMeta>,
    pub spec: Spec,
}

pub enum Spec {
    Pod(Box<PodSpec>),
    Job(Box<JobSpec>),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request<'a> {
    uid: String,
    kind: GroupVersionKind,
    operation: String,
    namespace: String,
    sub_resource: Option<String>,
    dry_run: Option<bool>,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Deserialize)]
struct GroupVersionKind {
    #[serde(default)]
    group: String,
    version: String,
    kind: String,
}

/// Without managedFields, which are the larger half of a new Pod.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Meta {
    name: Option<String>,
    generate_name: Option<String>,
    labels: Option<BTreeMap<String, String>>,
    annotations: Option<BTreeMap<String, String>>,
    owner_references: Option<Vec<OwnerReference>>,
}

#[derive(Deserialize)]
struct Envelope<R> {
    kind: Option<String>,
    request: Option<R>,
}

impl<'a, R: Deserialize<'a>> Envelope<R> {
    fn request(body: &'a [u8]) -> Result<R, String> {
        let envelope: Self =
            serde_json::from_slice(body).map_err(|error| format!("the body is {}", Unparseable::from(error)))?;
        if envelope.kind.as_deref() != Some("AdmissionReview") {
            return Err("the body's kind is not AdmissionReview".into());
        }
        Ok(envelope.request.ok_or("the AdmissionReview has no request")?)
    }
}

impl<'a> Review<'a> {
    /// Fails only where there is no review to answer.
    pub fn parse(body: &'a [u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Identified {
            uid: Option<String>,
        }
        // One pass over the body does for every review that an API server sends.
        let why = match Envelope::<Request<'_>>::request(body) {
            Ok(mut request) => return Ok(Self { uid: std::mem::take(&mut request.uid), request: Ok(request) }),
            Err(why) => why,
        };
        let uid = Envelope::<Identified>::request(body)?.uid.ok_or("the AdmissionReview's request has no uid")?;
        Ok(Self { uid, request: Err(why) })
    }

    pub fn creation(&self) -> Result<Creation, String> {
        let request = self.request.as_ref()?;
        let GroupVersionKind { group, version, kind } = &request.kind;
        let workload = match (group.as_str(), version.as_str(), kind.as_str()) {
            ("", "v1", "Pod") => Workload::Pod,
            ("batch", "v1", "Job") => Workload::Job,
            _ => return Err(format!("its kind {} is not a v1 Pod or Job", text::quote(kind))),
        };
        if request.operation != "CREATE" || request.sub_resource.as_ref().is_some_and(|name| !name.is_empty()) {
            return Err("it is not a creation".into());
        }
        if !crate::model::object::is_object_name(&request.namespace) {
            return Err(format!("its namespace {} is not a valid name", text::quote(&request.namespace)));
        }
        let json = request.object.get();
        limits::check(json, workload)?;
        let (meta, spec) = match workload {
            Workload::Pod => object(json).map(|(meta, spec)| (meta, Spec::Pod(spec)))?,
            Workload::Job => object(json).map(|(meta, spec)| (meta, Spec::Job(spec)))?,
        };
        Ok(Creation { namespace: request.namespace.clone(), dry_run: request.dry_run == Some(true), meta, spec })
    }
}

fn object<S: DeserializeOwned>(json: &str) -> Result<(Option<ObjectMeta>, Box<S>), String> {
    #[derive(Deserialize)]
    struct Object<S> {
        metadata: Option<Meta>,
        spec: Box<S>,
    }
    // serde would read an array as a struct too, and a patch would then not apply.
    if !json.starts_with('{') {
        return Err("it has no object".into());
    }
    let object: Object<S> =
        serde_json::from_str(json).map_err(|error| format!("its object is {}", Unparseable::from(error)))?;
    let meta = |Meta { name, generate_name, labels, annotations, owner_references }| ObjectMeta {
        name,
        generate_name,
        labels,
        annotations,
        owner_references,
        ..ObjectMeta::default()
    };
    Ok((object.metadata.map(meta), object.spec))
}

/// There is no way to build one that denies.
pub fn response(uid: &str, patch: &Patch, warnings: &[String]) -> Vec<u8> {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Reply<'a> {
        api_version: &'a str,
        kind: &'a str,
        response: Response<'a>,
    }
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Response<'a> {
        uid: &'a str,
        allowed: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        patch_type: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        patch: Option<String>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        warnings: Vec<String>,
    }
    let patch = (!patch.0.is_empty()).then(|| BASE64_STANDARD.encode(serde_json::to_vec(patch).unwrap_or_default()));
    let response = Response {
        uid,
        allowed: true,
        patch_type: patch.as_ref().map(|_| "JSONPatch"),
        patch,
        warnings: fit(warnings),
    };
    serde_json::to_vec(&Reply { api_version: "admission.k8s.io/v1", kind: "AdmissionReview", response })
        .unwrap_or_default()
}

fn fit(warnings: &[String]) -> Vec<String> {
    let mut bytes = 0;
    let lines = warnings.iter().map(|warning| format!("refgate: {}", text::shorten(warning, 700)));
    let mut fitting: Vec<_> = lines
        .take_while(|line| {
            bytes += line.len();
            bytes <= WARNING_BYTES
        })
        .collect();
    if fitting.len() < warnings.len() {
        fitting.push(format!("refgate: and {} more", warnings.len() - fitting.len()));
    }
    fitting
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Needs, testing::seeded};
    use proptest::prelude::*;
    use serde_json::{Value, json};

    fn review() -> Value {
        let spec = json!({"containers": [{"name": "c", "envFrom": [{"secretRef": {"name": "s"}}]}]});
        let object = json!({"metadata": {"annotations": {"refgate.dev/wait-for": "cm/a rv=1"}}, "spec": spec});
        let kind = json!({"group": "", "version": "v1", "kind": "Pod"});
        json!({"kind": "AdmissionReview", "request": {"uid": "u", "kind": kind, "operation": "CREATE", "namespace": "n", "object": object}})
    }

    #[test]
    fn a_body_that_is_no_review_says_why() {
        for (body, why) in [
            ("", "not the expected JSON at line 1"),
            (r#"{"kind": "Pod"}"#, "kind is not AdmissionReview"),
            (r#"{"kind": "AdmissionReview"}"#, "has no request"),
            (r#"{"kind": "AdmissionReview", "request": {}}"#, "has no uid"),
        ] {
            assert!(Review::parse(body.as_bytes()).err().unwrap().contains(why), "{body}");
        }
    }

    #[test]
    fn a_review_that_is_not_understood_can_still_be_answered() {
        for (pointer, value, why) in [
            ("/request/kind/kind", json!("Service"), "not a v1 Pod or Job"),
            ("/request/operation", json!("UPDATE"), "not a creation"),
            ("/request/namespace", json!("../x"), "not a valid name"),
            ("/request/object", json!(null), "no object"),
            ("/request/object/spec/containers", json!("MARKED"), "its object is not the expected JSON"),
        ] {
            let mut body = review();
            *body.pointer_mut(pointer).unwrap() = value;
            let error = Review::parse(body.to_string().as_bytes()).unwrap().creation().err().unwrap();
            assert!(error.contains(why) && !error.contains("MARKED"), "{error}");
        }
    }

    #[test]
    fn warnings_stay_below_the_size_at_which_the_api_server_cuts_them() {
        let fitted = fit(&vec!["w".repeat(91); 100]);
        assert!(fitted.concat().len() < 4096);
        assert_eq!(fitted.last().unwrap(), "refgate: and 65 more");
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn a_damaged_review_is_read_or_refused_with_printable_text(
            damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
        ) {
            let mut body = review().to_string().into_bytes();
            for (index, byte) in damage {
                *index.get_mut(&mut body) = byte;
            }
            match Review::parse(&body).and_then(|review| review.creation()) {
                Ok(Creation { meta, spec: Spec::Pod(spec), .. }) => {
                    prop_assert!(Needs::of(&meta.unwrap_or_default(), &spec).objects.len() <= 2);
                }
                Ok(_) => prop_assert!(false, "a Pod turned into a Job"),
                Err(why) => prop_assert!(!why.is_empty() && !why.contains(char::is_control)),
            }
        }
    }
}
