//! Reads the records that Helm keeps of a release.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{self, Call, METADATA_LIST, Metadata, Path},
            barrier::{ReadBarrier, SharedReads},
        },
        read::resources::{RESOURCE_BYTES, is_beyond_reach},
    },
    model::{
        DataRef, Kind, names,
        needs::catalog::Catalog,
        rollout::helm::{self, HelmRelease, Interest, Specs},
        wire::refs::is_object_name,
    },
};
use jiff::Timestamp;
use std::{cmp::Reverse, sync::Arc};

type Listed = Result<Arc<Vec<Revision>>, Error>;
type Content = Result<Option<Arc<Specs>>, Error>;

pub struct HelmRecords {
    api: Api,
    lists: SharedReads<(String, String), Listed>,
    /// One at a time, because a record can unpack to 16 MiB.
    contents: SharedReads<(Revision, Interest), Content>,
    /// A record's manifest never changes, so any read of it will do.
    any_time: ReadBarrier,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Revision {
    name: String,
    uid: String,
    number: u64,
    status: String,
    created: Timestamp,
}

impl HelmRecords {
    pub fn new(api: Api) -> Self {
        Self { api, lists: SharedReads::new(4), contents: SharedReads::new(1), any_time: ReadBarrier::now() }
    }

    /// `None` where the release has no record in this namespace, or none that can be understood.
    pub async fn latest(
        &self,
        release: &str,
        interest: Interest,
        catalog: &Catalog,
        barrier: ReadBarrier,
    ) -> Result<Option<HelmRelease>, Error> {
        // The name comes from an annotation, and goes into a selector.
        if !is_object_name(release) {
            return Ok(None);
        }
        let path = Path::core(Some(&interest.namespace), "secrets")
            .query("labelSelector", format_args!("owner=helm,name={release}"));
        let key = (interest.namespace.clone(), release.to_owned());
        let revisions = self.lists.get(key, barrier, || list(self.api.clone(), path)).await?;
        let Some((latest, before)) = revisions.split_first() else { return Ok(None) };
        let mut release =
            HelmRelease { record: DataRef::new(Kind::Secret, &latest.name), created: latest.created, changes: None };
        if latest.status.starts_with("pending") {
            let Some(specs) = self.specs(latest, &interest, catalog).await? else { return Ok(None) };
            let mut earlier = Vec::new();
            for revision in before {
                earlier.extend(self.specs(revision, &interest, catalog).await?);
            }
            release.changes = Some(helm::changes(&specs, &earlier));
        }
        Ok(Some(release))
    }

    async fn specs(&self, revision: &Revision, interest: &Interest, catalog: &Catalog) -> Content {
        let read = || {
            let (api, interest, catalog) = (self.api.clone(), interest.clone(), catalog.clone());
            let path = Path::core(Some(&interest.namespace), "secrets").join(&revision.name);
            async move {
                let secret = match api::optional(api.send(Call::get("read_helm", path).limit(RESOURCE_BYTES)).await) {
                    Ok(Some(secret)) => secret,
                    Err(error) if !is_beyond_reach(&error) => return Err(error),
                    _ => return Ok(None),
                };
                // Unpacking a large record would keep the one thread that answers reviews busy.
                Ok(tokio::task::spawn_blocking(move || interest.find_in(&secret, &catalog))
                    .await
                    .ok()
                    .flatten()
                    .map(Arc::new))
            }
        };
        let (key, began) = ((revision.clone(), interest.clone()), ReadBarrier::now());
        match self.contents.get(key.clone(), self.any_time, read).await {
            // The failure may be an earlier check's.
            Err(_) => self.contents.get(key, began, read).await,
            specs => specs,
        }
    }
}

/// The latest revision, the one before it, and the last one that succeeded.
async fn list(api: Api, path: Path) -> Listed {
    let revision = |Metadata { metadata }| {
        Some(Revision {
            number: names::label(&metadata, "version")?.parse().ok()?,
            status: names::label(&metadata, "status")?.into(),
            name: metadata.name?,
            uid: metadata.uid?,
            created: metadata.creation_timestamp?.0,
        })
    };
    let mut revisions = api.list("read_helm", path, METADATA_LIST, revision).await?;
    revisions.sort_by_key(|revision| Reverse(revision.number));
    let deployed = revisions.iter().position(|revision| revision.status == "deployed");
    let kept = revisions.into_iter().enumerate().filter(|(index, _)| *index < 2 || Some(*index) == deployed);
    Ok(Arc::new(kept.map(|(_, revision)| revision).collect()))
}
