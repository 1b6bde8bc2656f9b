//! A throwaway Kubernetes cluster, for refgate's tests, demo and benchmark.
//!
//! As root it has etcd, two API servers, the scheduler, the controller manager and two kubelets on containerd, in
//! network, mount and PID namespaces of its own. The kubelets use the second API server, whose Secret and ConfigMap
//! cache can be made to lag. The API servers can be put behind a balancer.
//! Without root it is a control plane on loopback, with refgate as a local process.

mod balancer;
mod client;
mod cluster;
mod image;
mod install;
mod isolate;
mod namespace;
mod nodes;
mod process;
mod producer;
mod relay;
mod release;
pub mod tools;
mod wait;
mod webhook;

pub use client::{Client, Response};
pub use cluster::{BALANCER, Cluster, Options, mutating_policy_version};
pub use install::{CHART, Metrics, Replica, SYSTEM};
pub use isolate::{Sandbox, fetch, isolate};
pub use namespace::{BUSYBOX, GATE, Namespace, Via, condition, gates, is_gated, keeper, merged, on, parked, reader};
pub use nix::sys::signal::Signal;
pub use nodes::has_watch_list;
pub use process::{Output, run};
pub use producer::{Kind, Producer};
pub use release::{deployment, from_config_map};
pub use wait::{throughout, until, within};
pub use webhook::{Answer, Intercept, UpdateWebhook, serve_patches};
