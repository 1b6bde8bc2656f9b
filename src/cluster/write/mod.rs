//! Everything that refgate writes, beside the reads that those writes need. [`workloads`] patches held Pods and Jobs,
//! [`events`] records Events, [`ledger`] stores the evidence about stale nodes, [`audit`] stores what audit mode has
//! found, and [`tls`] has the certificate's objects. [`gating`] removes what adds the gate. They may use the rest of
//! `cluster`.

pub mod audit;
pub mod events;
pub mod gating;
pub mod ledger;
pub mod tls;
pub mod workloads;
