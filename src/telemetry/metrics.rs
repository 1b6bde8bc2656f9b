//! The metric names are public. Label values come from fixed lists, apart from the API servers' addresses.

use prometheus_client::{
    encoding::text,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};
use std::sync::{LazyLock, atomic::AtomicU64};

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

type Labels<const N: usize> = [(&'static str, &'static str); N];
type OneLabel = [(&'static str, String); 1];
type Seconds = Gauge<f64, AtomicU64>;

pub struct Metrics {
    registry: Registry,
    pub admissions: Family<Labels<2>, Counter>,
    pub admission_duration: Histogram,
    pub held: Family<Labels<2>, Gauge>,
    pub held_for_producer: Family<Labels<2>, Gauge>,
    pub producer_covered: Family<Labels<1>, Gauge>,
    pub oldest_hold: Seconds,
    pub hold_duration: Histogram,
    pub releases: Family<Labels<2>, Counter>,
    pub timeouts: Family<Labels<1>, Counter>,
    pub races_caught: Family<Labels<1>, Counter>,
    pub unchecked_pods: Counter,
    pub unconfirmed_pods: Gauge,
    pub api_requests: Family<Labels<2>, Counter>,
    pub watch_relists: Family<OneLabel, Counter>,
    pub server_lag: Family<OneLabel, Seconds>,
    pub server_reachable: Family<OneLabel, Gauge>,
    pub servers: Family<Labels<1>, Gauge>,
    pub coverage_reduced: Gauge,
    pub impaired: Gauge,
    pub followed_namespaces: Family<Labels<1>, Gauge>,
    pub certificate_expiry: Gauge,
}

impl Metrics {
    fn new() -> Self {
        fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
            let metric = M::default();
            registry.register(name, help, metric.clone());
            metric
        }
        fn histogram(registry: &mut Registry, name: &str, help: &str, first: f64, factor: f64) -> Histogram {
            let metric = Histogram::new(exponential_buckets(first, factor, 12));
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("refgate");
        let r = &mut registry;
        Self {
            admissions: add(r, "admissions", "Creations reviewed, by kind and decision"),
            admission_duration: histogram(r, "admission_duration_seconds", "Time to answer a review", 0.00025, 2.0),
            held: add(r, "held", "Pods and Jobs held now, by kind and reason"),
            held_for_producer: add(
                r,
                "held_for_producer",
                "Pods and Jobs held now for a producer, by its kind and state",
            ),
            producer_covered: add(r, "producer_covered", "1 for each kind of producer that is installed and followed"),
            oldest_hold: add(r, "oldest_hold_seconds", "Age of the oldest held Pod or Job"),
            hold_duration: histogram(r, "hold_duration_seconds", "Time from creation to release", 0.01, 3.0),
            releases: add(r, "releases", "Releases by this replica, by kind and outcome"),
            timeouts: add(r, "timeouts", "Holds that reached their timeout, by the action taken"),
            races_caught: add(
                r,
                "races_caught",
                "Releases that followed a real wait or avoided a stale node, by reason",
            ),
            unchecked_pods: add(r, "unchecked_pods", "Pods of opted-in namespaces that were created without a review"),
            unconfirmed_pods: add(r, "unconfirmed_pods", "Running Pods that started although something was unmet"),
            api_requests: add(r, "api_requests", "Requests to the API apart from watches, by operation and outcome"),
            watch_relists: add(r, "watch_relists", "Times that a watch had to start afresh, by resource"),
            server_lag: add(r, "apiserver_lag_seconds", "How long a Pod has been waiting for this server's cache"),
            server_reachable: add(
                r,
                "apiserver_reachable",
                "Whether this server answers at its address, or over its connection",
            ),
            servers: add(r, "apiservers", "API servers that are live by their Leases, and that are covered by a probe"),
            impaired: add(r, "impaired", "1 while the API refuses this replica, or is out of its reach"),
            coverage_reduced: add(r, "coverage_reduced", "1 while some API server may not be probed"),
            followed_namespaces: add(
                r,
                "followed_namespaces",
                "Namespaces that are watched, by the scope of the watches",
            ),
            certificate_expiry: add(r, "certificate_expiry_timestamp_seconds", "When the serving certificate expires"),
            registry,
        }
    }

    pub fn render(&self) -> String {
        let mut out = String::new();
        // Writing to a String cannot fail.
        let _ = text::encode(&mut out, &self.registry);
        out
    }
}
