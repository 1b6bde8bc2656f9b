//! Releases held Pods and Jobs. It uses `confirm` and what that uses, and knows nothing of the webhook.
//!
//! ```text
//! watches ── Input ──> schedule ── Task ──> release: check, and remove the gate
//!                       ^    │              report: write the condition and Events
//!                       │  index                │
//!                       └──────── Done ─────────┘
//! ```
//!
//! The [`schedule`] is synchronous, and is told the time. It keeps what is held in the [`index`], hands out tasks through
//! [`fair`] queues, and lets one of its [`peers`] go first. [`unheld`] looks at the Pods that refgate does not hold,
//! [`namespaces`] at the namespaces themselves, and [`owners`] tells workloads of their Pods' holds.
//!
//! Everything here can be rebuilt from the cluster, and every write is guarded. So any replica can take any Pod, and a
//! restart loses nothing.

mod event_limits;
mod fair;
mod index;
mod messages;
mod namespaces;
mod owners;
mod peers;
mod release;
mod report;
mod schedule;
#[cfg(test)]
mod simulation;
mod unheld;
mod watches;

use crate::{cluster::Api, confirm::Checker, telemetry::readiness::Starting};
use messages::{Done, Task};
use namespaces::NamespaceChanges;
use owners::Owners;
use schedule::Schedule;
use std::{collections::BTreeSet, sync::Arc, time::Duration};
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, MissedTickBehavior, interval, sleep_until},
};

pub struct Controller {
    pub api: Api,
    pub checker: Arc<Checker>,
    /// refgate's own namespace, Service and Pod, by which it finds the other replicas.
    pub namespace: String,
    pub service: String,
    pub replica: String,
    /// How often some held Pods are checked although nothing woke them. Zero means never.
    pub resync: Duration,
}

impl Controller {
    /// Returns only if a part of it has panicked, so that the process can be restarted.
    pub async fn run(self, starting: Starting) {
        let (sender, mut inputs) = mpsc::channel(256);
        let mut watches = watches::Watches::new(self.api.clone(), sender);
        let namespaces = &self.checker.namespaces;
        namespaces.started().await;
        let lists = watches.held(namespaces);
        watches.evidence(&self.checker);
        let lasting_holds = watches.owners();
        watches.peers(&self.namespace, &self.service);

        let mut schedule = Schedule::new(self.replica, lists, self.resync, Instant::now());
        let (mut owners, mut changes) = (Owners::default(), NamespaceChanges::default());
        let (mut running, mut ticks) = (JoinSet::new(), interval(Duration::from_secs(1)));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            while let Some((ticket, task)) = schedule.next_task(Instant::now()) {
                let (api, checker) = (self.api.clone(), self.checker.clone());
                running.spawn(async move {
                    api.throttle.wait(ticket.namespace()).await;
                    (ticket, run(&api, &checker, task).await)
                });
            }
            if schedule.has_listed() && self.checker.resources.has_started() {
                starting.done();
            }
            tokio::select! {
                Some(input) = inputs.recv() => schedule.take(input, Instant::now()),
                Some(result) = running.join_next() => match result {
                    Ok((ticket, done)) => schedule.finish(ticket, done, Instant::now()),
                    Err(_) => return,
                },
                () = sleep_until(schedule.next_due()) => {}
                _ = ticks.tick() => {
                    let (clock, now) = (self.api.clock.now(), Instant::now());
                    report::publish(schedule.workloads(), clock);
                    let busy = BTreeSet::from_iter(schedule.workloads().map(|workload| &workload.id.namespace));
                    let ours = BTreeSet::from_iter(busy.iter().filter(|name| schedule.goes_first(name)));
                    let held = schedule.workloads().filter(|workload| ours.contains(&&workload.id.namespace));
                    owners.due(held, clock, now).into_iter().for_each(|hold| drop(lasting_holds.send(hold)));
                    namespaces.keep_following(busy.into_iter().cloned().collect());
                    changes.take(namespaces, now).into_iter().for_each(|input| schedule.take(input, now));
                }
                () = self.checker.resources.started(), if !self.checker.resources.has_started() => {}
                () = watches.one_has_ended() => return,
            }
        }
    }
}

async fn run(api: &Api, checker: &Checker, task: Task) -> Done {
    match task {
        Task::Check { workload, plan } => release::check(api, checker, workload, plan).await,
        Task::Report { workload, waiting } => report::say_why(api, &workload, waiting).await,
        Task::Close { workload, ending } => report::close(api, &workload, ending).await,
        Task::Event { draft, attempt } => report::record(api, draft, attempt).await,
    }
}
