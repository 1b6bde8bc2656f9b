//! Everything that `serve` writes, beside the reads that those writes need. [`workloads`] patches held Pods and Jobs,
//! [`events`] records Events, [`ledger`] stores the evidence about stale nodes, and [`tls`] has the certificate's
//! objects. They may use the rest of `cluster`.

pub mod events;
pub mod ledger;
pub mod tls;
pub mod workloads;
