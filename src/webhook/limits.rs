//! Bounds on what one review may cost.
//!
//! The API server calls mutating webhooks before it validates, so any user can have it send a Pod with a million
//! empty containers: 3 bytes each as JSON, and more than 1 kB each once parsed. The size is estimated first.

use crate::model::subject::Workload;
use k8s_openapi::api::core::v1::{EnvVar, Volume};

/// The API server takes 3 MiB, which grows where protobuf becomes JSON and managedFields are added.
pub const BODY_BYTES: usize = 16 << 20;
/// For all the bodies that are being read at one time.
pub const BUFFERED_BYTES: usize = 48 << 20;
/// A Job's managedFields, its deepest part, nest about 16 levels.
pub const NESTING: usize = 64;
const PARSED_BYTES: usize = 48 << 20;

/// The largest element of an array directly in a PodSpec, and of one further down.
const LARGE_ELEMENT: usize = size_of::<Volume>();
const ELEMENT: usize = size_of::<EnvVar>();
const MEMBER: usize = 64;

/// Checks an object, which is known to be valid JSON, before it is parsed.
pub fn check(json: &str, kind: Workload) -> Result<(), String> {
    // Containers and volumes are in arrays directly under the PodSpec.
    let large_depth = if kind == Workload::Pod { 3 } else { 5 };
    let (mut open, mut estimate) = (Vec::new(), 0);
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => {
                while let Some(inside) = bytes.next().filter(|inside| *inside != b'"') {
                    if inside == b'\\' {
                        bytes.next();
                    }
                }
            }
            b'{' | b'[' if open.len() == NESTING => return Err(format!("it nests deeper than {NESTING} levels")),
            b'{' | b'[' | b',' => {
                if byte != b',' {
                    open.push(byte);
                }
                estimate += match open.last() {
                    Some(b'[') if open.len() <= large_depth => LARGE_ELEMENT,
                    Some(b'[') => ELEMENT,
                    _ => MEMBER,
                };
            }
            b'}' | b']' => drop(open.pop()),
            _ => {}
        }
    }
    if estimate > PARSED_BYTES {
        return Err(format!("it has so many parts that reading it would take more than {} MiB", PARSED_BYTES >> 20));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn the_largest_pod_that_etcd_stores_passes_and_a_bomb_does_not() {
        let variable = json!({"name": "A", "valueFrom": {"secretKeyRef": {"name": "s", "key": "[[\"{"}}});
        let large = json!({"spec": {"containers": [{"env": vec![variable; 50_000]}]}}).to_string();
        assert_eq!(check(&large, Workload::Pod), Ok(()));
        let bomb = json!({"spec": {"containers": vec![json!({}); 100_000]}}).to_string();
        assert!(check(&bomb, Workload::Pod).unwrap_err().contains("so many parts"));
        assert!(check(&("[".repeat(65) + &"]".repeat(65)), Workload::Pod).unwrap_err().contains("nests deeper"));
    }
}
