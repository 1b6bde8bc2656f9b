//! Everything that refgate writes, beside the reads that those writes need. [`workloads`] patches held Pods and Jobs,
//! [`events`] records Events, [`audit`] stores what audit mode has found, and [`tls`] has the certificate's objects.
//! [`gating`] removes what adds the gate.

pub mod audit;
pub mod events;
pub mod gating;
pub mod tls;
pub mod workloads;
