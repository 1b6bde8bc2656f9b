//! What is assumed about an installation that cannot be asked: the chart's defaults, with every producer installed.

use crate::model::{
    ResourceType,
    needs::catalog::{Catalog, Served},
    rollout::declared::PRODUCERS,
};

/// The group, the plural, the kind and the short names of the built-in resources that `wait-for` may name by default.
const WORKLOADS: [(&str, &str, &str, &str); 3] = [
    ("batch", "jobs", "Job", ""),
    ("apps", "deployments", "Deployment", "deploy"),
    ("apps", "statefulsets", "StatefulSet", "sts"),
];
const PRODUCER_SHORT_NAMES: [(&str, &str); 2] = [("ExternalSecret", "es"), ("Certificate", "cert certs")];

pub fn assumed() -> Catalog {
    let served = |of, kind: &str, short: &str| Served {
        of,
        version: String::new(),
        kind: kind.into(),
        aliases: short.split_whitespace().map(Into::into).collect(),
    };
    let workloads =
        WORKLOADS.map(|(group, plural, kind, short)| served(ResourceType::namespaced(group, plural), kind, short));
    let short_names =
        |kind| PRODUCER_SHORT_NAMES.iter().find(|(known, _)| *known == kind).map_or("", |(_, short)| short);
    let producers =
        PRODUCERS.iter().map(|producer| served(producer.resource_type(), producer.kind, short_names(producer.kind)));
    let served: Vec<_> = workloads.into_iter().chain(producers).collect();
    Catalog { listed: served.iter().map(|served| served.of.clone()).filter(|of| of.namespaced).collect(), served }
}
