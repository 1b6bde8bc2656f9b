//! The AdmissionReview wire format, with only the fields that refgate needs.

use super::limits;
use crate::model::{
    text,
    wire::{
        Unparseable,
        meta::Lean,
        pod::{JobSpec, PodSpec, WorkloadSpec},
        refs::is_object_name,
    },
};
use base64::{Engine, prelude::BASE64_STANDARD};
use json_patch::Patch;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::{from_slice, from_str};

/// Once all warnings together pass 4096 characters, the API server cuts each to 256 and drops some.
const WARNING_BYTES: usize = 3500;

/// Enough of a review to answer it.
pub struct Review {
    pub uid: String,
    /// An error says why it is not understood.
    pub creation: Result<Creation, String>,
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
    /// A Deployment, StatefulSet, DaemonSet or CronJob, which may also be updated.
    Workload(Box<WorkloadSpec>),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request<S> {
    uid: String,
    kind: GroupVersionKind,
    operation: String,
    namespace: String,
    sub_resource: Option<String>,
    dry_run: Option<bool>,
    object: Option<Object<S>>,
}

#[derive(Deserialize)]
struct GroupVersionKind {
    #[serde(default)]
    group: String,
    version: String,
    kind: String,
}

#[derive(Deserialize)]
struct Object<S> {
    metadata: Option<Lean>,
    spec: Box<S>,
}

#[derive(Deserialize)]
struct Envelope<R> {
    kind: Option<String>,
    request: Option<R>,
}

fn request<R>(parsed: serde_json::Result<Envelope<R>>) -> Result<R, String> {
    let envelope = parsed.map_err(|error| format!("the body is {}", Unparseable::from(error)))?;
    if envelope.kind.as_deref() != Some("AdmissionReview") {
        return Err("the body's kind is not AdmissionReview".into());
    }
    Ok(envelope.request.ok_or("the AdmissionReview has no request")?)
}

impl Review {
    /// Fails only where there is no review to answer.
    pub fn parse(body: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Identified {
            uid: Option<String>,
        }
        Self::understand(body).or_else(|why| {
            let uid = request::<Identified>(from_slice(body))?.uid.ok_or("the AdmissionReview's request has no uid")?;
            Ok(Self { uid, creation: Err(why) })
        })
    }

    /// Nearly every review is of a Pod, and takes one pass over the body. A Job takes a second.
    fn understand(body: &[u8]) -> Result<Self, String> {
        let body =
            str::from_utf8(body).map_err(|error| format!("the body is not UTF-8 at byte {}", error.valid_up_to()))?;
        limits::check(body)?;
        let as_pod = request::<Request<PodSpec>>(from_str(body))?;
        let GroupVersionKind { group, version, kind } = &as_pod.kind;
        match (group.as_str(), version.as_str(), kind.as_str()) {
            ("", "v1", "Pod") => as_pod.into_review(&["CREATE"], Spec::Pod),
            ("batch", "v1", "Job") => {
                drop(as_pod);
                request::<Request<JobSpec>>(from_str(body))?.into_review(&["CREATE"], Spec::Job)
            }
            ("apps", "v1", "Deployment" | "StatefulSet" | "DaemonSet") | ("batch", "v1", "CronJob") => {
                drop(as_pod);
                request::<Request<WorkloadSpec>>(from_str(body))?.into_review(&["CREATE", "UPDATE"], Spec::Workload)
            }
            _ => Err(format!("its kind {} is not one that refgate reviews", text::quote(kind))),
        }
    }
}

impl<S> Request<S> {
    fn into_review(self, operations: &[&str], spec: fn(Box<S>) -> Spec) -> Result<Review, String> {
        if !operations.contains(&self.operation.as_str()) || self.sub_resource.is_some_and(|name| !name.is_empty()) {
            return Err("it is not a creation".into());
        }
        if !is_object_name(&self.namespace) {
            return Err(format!("its namespace {} is not a valid name", text::quote(&self.namespace)));
        }
        let object = self.object.ok_or("it has no object")?;
        let creation = Creation {
            namespace: self.namespace,
            dry_run: self.dry_run == Some(true),
            meta: object.metadata.map(|Lean(meta)| meta),
            spec: spec(object.spec),
        };
        Ok(Review { uid: self.uid, creation: Ok(creation) })
    }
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
            ("/request/kind/kind", json!("Service"), "not one that refgate reviews"),
            ("/request/operation", json!("UPDATE"), "not a creation"),
            ("/request/namespace", json!("../x"), "not a valid name"),
            ("/request/object", json!(null), "no object"),
            ("/request/object/spec/containers", json!("MARKED"), "is not the expected JSON"),
        ] {
            let mut body = review();
            *body.pointer_mut(pointer).unwrap() = value;
            let error = Review::parse(body.to_string().as_bytes()).unwrap().creation.err().unwrap();
            assert!(error.contains(why) && !error.contains("MARKED"), "{error}");
        }
        let mut body = review().to_string().into_bytes();
        let inside_a_string = body.iter().position(|byte| *byte == b'=').unwrap();
        body[inside_a_string] = 0xff;
        assert!(Review::parse(&body).unwrap().creation.err().unwrap().contains("not UTF-8"));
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
            match Review::parse(&body).and_then(|review| review.creation) {
                Ok(Creation { meta, spec: Spec::Pod(spec), .. }) => {
                    prop_assert!(Needs::of(&meta.unwrap_or_default(), &spec).objects.len() <= 2);
                }
                Ok(_) => prop_assert!(false, "a Pod turned into a Job"),
                Err(why) => prop_assert!(!why.is_empty() && !why.contains(char::is_control)),
            }
        }
    }
}
