//! What a check is about.

use crate::model::{
    Needs, Policy,
    needs::{catalog::Catalog, origin::Origin},
};
use jiff::Timestamp;
use std::time::Duration;

#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub namespace: &'a str,
    pub needs: &'a Needs,
    pub origin: &'a Origin,
    pub policy: Policy,
    pub catalog: &'a Catalog,
    /// For what is not stored yet, this is the present.
    pub created: Timestamp,
    pub age: Duration,
    /// False for a Job, and for a Pod that has its node already.
    pub will_be_scheduled: bool,
    /// False in the webhook, which must answer at once. It gates a Pod whose check needs a slow step.
    pub has_time: bool,
}
