//! What is assumed about an installation that cannot be asked: the chart's defaults, with every producer installed.

use crate::model::{
    ResourceType,
    needs::catalog::{Catalog, Served},
    rollout::declared::Declared,
};

/// The group, the plural, the kind and the short names of the built-in resources that `wait-for` may name by default.
const WORKLOADS: [(&str, &str, &str, &str); 3] = [
    ("batch", "jobs", "Job", ""),
    ("apps", "deployments", "Deployment", "deploy"),
    ("apps", "statefulsets", "StatefulSet", "sts"),
];
const PRODUCER_SHORT_NAMES: [(&str, &str); 2] = [("ExternalSecret", "es"), ("Certificate", "cert certs")];

pub fn assumed(declared: Declared) -> Catalog {
    let served = |of, kind: &str, short: &str| Served {
        of,
        version: String::new(),
        kind: kind.into(),
        aliases: short.split_whitespace().map(Into::into).collect(),
    };
    let workloads =
        WORKLOADS.map(|(group, plural, kind, short)| served(ResourceType::namespaced(group, plural), kind, short));
    let short_names =
        |kind: &str| PRODUCER_SHORT_NAMES.iter().find(|(known, _)| *known == kind).map_or("", |(_, short)| short);
    let producers = declared.iter().filter(|producer| producer.is_built_in);
    let producers =
        producers.map(|producer| served(producer.of.clone(), &producer.title, short_names(&producer.title)));
    let served: Vec<_> = workloads.into_iter().chain(producers).collect();
    let listed = served.iter().map(|served| served.of.clone()).filter(|of| of.namespaced).collect();
    Catalog { served, ..Catalog::new(listed, declared) }
}
