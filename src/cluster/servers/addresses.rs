//! The addresses and the Pods behind a Service, from its EndpointSlices.

use crate::cluster::{
    Api, Error,
    client::{
        api::{JSON, Path},
        watch,
    },
};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use std::{collections::BTreeSet, net::SocketAddr};

fn selector(service: &str) -> String {
    format!("kubernetes.io/service-name={service}")
}

pub async fn list_endpoint_slices(api: &Api, namespace: &str, service: &str) -> Result<Vec<EndpointSlice>, Error> {
    let path = Path::new("/apis/discovery.k8s.io/v1", Some(namespace), "endpointslices");
    api.list("list_endpoints", path.query("labelSelector", selector(service)), JSON, Some).await
}

/// A Service's EndpointSlices, again after each change.
pub fn endpoint_slices(
    api: &Api,
    namespace: &str,
    service: &str,
) -> impl futures::Stream<Item = Vec<EndpointSlice>> + use<> {
    watch::snapshots(kube::Api::namespaced(api.client(), namespace), watch::config().labels(&selector(service)))
}

/// The names of the Pods that are ready behind a Service.
pub fn ready_pods(slices: &[EndpointSlice]) -> Vec<String> {
    let endpoints = slices.iter().flat_map(|slice| &slice.endpoints);
    let ready = endpoints
        .filter(|endpoint| endpoint.conditions.as_ref().is_none_or(|conditions| conditions.ready != Some(false)));
    Vec::from_iter(ready.filter_map(|endpoint| endpoint.target_ref.as_ref()?.name.clone()).collect::<BTreeSet<_>>())
}

pub(super) fn of(slice: &EndpointSlice) -> Vec<SocketAddr> {
    let port = slice.ports.iter().flatten().find_map(|port| u16::try_from(port.port?).ok()).unwrap_or(443);
    let ips = slice.endpoints.iter().filter_map(|endpoint| endpoint.addresses.first()?.parse().ok());
    ips.map(|ip| SocketAddr::new(ip, port)).collect()
}
