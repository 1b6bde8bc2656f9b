//! Bounds on what one review may cost.
//!
//! The API server calls mutating webhooks before it validates, so any user can have it send a Pod with a million
//! empty containers: 3 bytes each as JSON, and 40 times that once parsed. The size is estimated first.

use crate::model::wire::{pod::Volume, size::JsonSize};

/// The API server takes 3 MiB, which grows where protobuf becomes JSON and managedFields are added.
pub const BODY_BYTES: usize = 16 << 20;
/// For all the bodies that are being read at one time.
pub const BUFFERED_BYTES: usize = 48 << 20;
/// A Job's managedFields, its deepest part, nest about 16 levels.
pub const NESTING: usize = 64;
const PARSED_BYTES: usize = 48 << 20;

/// The largest element of any array that is read.
const ELEMENT: usize = size_of::<Volume>();
const MEMBER: usize = 64;
/// Up to this size even a body of nothing but commas stays within the limit, so it needs no estimate.
const SMALL_BYTES: usize = 128 << 10;
const _: () = assert!(SMALL_BYTES * ELEMENT <= PARSED_BYTES);

/// Checks a body before it is parsed.
pub fn check(json: &str) -> Result<(), String> {
    if json.len() <= SMALL_BYTES {
        return Ok(());
    }
    let size = JsonSize::of(json.as_bytes());
    if size.depth > NESTING {
        return Err(format!("it nests deeper than {NESTING} levels"));
    }
    if size.elements * ELEMENT + size.members * MEMBER > PARSED_BYTES {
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
        assert_eq!(check(&large), Ok(()));
        let bomb = json!({"spec": {"containers": vec![json!({}); 200_000]}}).to_string();
        assert!(check(&bomb).unwrap_err().contains("so many parts"));
        assert!(check(&("[".repeat(65) + &" ".repeat(SMALL_BYTES))).unwrap_err().contains("nests deeper"));
    }
}
