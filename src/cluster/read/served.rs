//! Asks the API server which resources it serves.
//!
//! Nothing reports a change short of watching every CRD, so this is repeated. While nothing changes, that is one
//! request with an empty answer.

use crate::{
    cluster::{
        Api, Error,
        client::api::{self, Call, Path},
    },
    model::{ResourceType, needs::catalog::Served},
};
use http::{HeaderValue, StatusCode, header};
use kube::core::discovery::v2::APIGroupDiscoveryList;

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";

pub struct Discovery {
    wanted: Vec<ResourceType>,
    documents: Vec<Document>,
    last_answer: Vec<Served>,
}

struct Document {
    prefix: &'static str,
    etag: Option<HeaderValue>,
    served: Vec<Served>,
}

impl Discovery {
    pub fn new(wanted: Vec<ResourceType>) -> Self {
        let core = wanted.iter().any(|of| of.group.is_empty()).then_some("/api");
        let document = |prefix| Document { prefix, etag: None, served: Vec::new() };
        Self { documents: ["/apis"].into_iter().chain(core).map(document).collect(), wanted, last_answer: Vec::new() }
    }

    /// Those of the wanted resources that are served. One counts until two answers in a row lack it, because an API
    /// server that is starting leaves some out.
    pub async fn ask(&mut self, api: &Api) -> Result<Vec<Served>, Error> {
        for document in &mut self.documents {
            let call = Call::get("discovery", Path::root(document.prefix)).accept(AGGREGATED);
            let response = match api.respond(call.unless(document.etag.clone())).await {
                Err(error) if error.is(StatusCode::NOT_MODIFIED) => continue,
                other => other?,
            };
            document.served =
                all_in(api::parse(response.body())?).filter(|served| self.wanted.contains(&served.of)).collect();
            document.etag = response.headers().get(header::ETAG).cloned();
        }
        let answer = self.documents.iter().flat_map(|document| document.served.clone()).collect();
        let before = std::mem::replace(&mut self.last_answer, answer);
        let find = |of: &ResourceType| {
            self.last_answer.iter().chain(&before).find(|served: &&Served| served.of == *of).cloned()
        };
        Ok(self.wanted.iter().filter_map(find).collect())
    }
}

/// Every resource that has a group. For a command that runs once.
pub async fn everything(api: &Api) -> Result<Vec<Served>, Error> {
    Ok(all_in(api.json(Call::get("discovery", Path::root("/apis")).accept(AGGREGATED)).await?).collect())
}

/// A resource comes once for each of its versions, in the order of preference.
fn all_in(groups: APIGroupDiscoveryList) -> impl Iterator<Item = Served> {
    let mut all = Vec::new();
    for group in groups.items {
        let name = group.metadata.and_then(|metadata| metadata.name).unwrap_or_default();
        for served in group.versions {
            for resource in served.resources {
                let Some(kind) = resource.response_kind.and_then(|response| response.kind) else { continue };
                let of = ResourceType {
                    namespaced: resource.scope.as_deref() == Some("Namespaced"),
                    ..ResourceType::namespaced(&name, &resource.resource.unwrap_or_default())
                };
                let aliases = resource.singular_resource.into_iter().chain(resource.short_names).collect();
                all.push(Served { of, version: served.version.clone().unwrap_or_default(), kind, aliases });
            }
        }
    }
    all.into_iter()
}
