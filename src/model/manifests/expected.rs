//! What `--expect` says will be in the cluster.

use crate::model::{DataRef, Kind};
use std::str::FromStr;
use wildmatch::WildMatch;

/// `KIND/NAME`, where a `*` in the name stands for any text.
#[derive(Clone)]
pub struct Assumed {
    kind: Kind,
    name: WildMatch,
}

impl FromStr for Assumed {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let example: DataRef = text.replace('*', "x").parse()?;
        let (_, name) = text.split_once('/').unwrap_or_default();
        Ok(Self { kind: example.kind, name: WildMatch::new(name) })
    }
}

impl Assumed {
    pub fn covers(&self, object: &DataRef) -> bool {
        self.kind == object.kind && self.name.matches(&object.name)
    }
}
