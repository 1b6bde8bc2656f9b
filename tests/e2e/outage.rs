//! One outage of every replica. Many histories share it, because the restart is the slowest step of each.

use crate::{endings, histories};
use anyhow::Result;
use harness::Cluster;
use tokio::sync::watch;

tests! {
    Alone: a_restart_of_every_replica_forgets_no_stale_node_and_leaves_no_pod_untidy;
}

/// One history's part in the outage. A stage begins when every history waits for it or for a later one, or has ended.
#[derive(Clone)]
pub struct Outage {
    /// A stage cannot begin while any history still has its ticket.
    tickets: [Option<watch::Receiver<()>>; 3],
    stages: watch::Receiver<usize>,
}

impl Outage {
    /// Waits until the other histories are ready, for a step that must come just before the replicas stop.
    pub async fn imminent(&mut self) -> Result<()> {
        self.reach(1).await
    }

    /// Waits until no replica is left.
    pub async fn begun(&mut self) -> Result<()> {
        self.reach(2).await
    }

    /// Waits until the new replicas are ready.
    pub async fn over(&mut self) -> Result<()> {
        self.reach(3).await
    }

    async fn reach(&mut self, stage: usize) -> Result<()> {
        self.tickets[..stage].fill(None);
        self.stages.wait_for(|begun| *begun >= stage).await?;
        Ok(())
    }
}

async fn a_restart_of_every_replica_forgets_no_stale_node_and_leaves_no_pod_untidy(cluster: &Cluster) -> Result<()> {
    let (stages, gates) = (watch::Sender::new(0), [(); 3].map(|()| watch::Sender::new(())));
    let outage = Outage { tickets: gates.each_ref().map(|gate| Some(gate.subscribe())), stages: stages.subscribe() };
    let conduct = async {
        for (gate, replicas) in gates.iter().zip([None, Some(0), Some(2)]) {
            gate.closed().await;
            if let Some(replicas) = replicas {
                cluster.scale(replicas).await?;
            }
            stages.send_modify(|begun| *begun += 1);
        }
        anyhow::Ok(())
    };
    let (stale_nodes, endings) = (histories::across(cluster, outage.clone()), endings::across(cluster, outage));
    // The replicas come back even if a history has failed.
    let ((), outcome) = tokio::try_join!(conduct, async { Ok(side_by_side![stale_nodes, endings]) })?;
    outcome
}
