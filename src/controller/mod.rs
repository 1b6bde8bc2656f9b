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
//! [`steered`] at those that it has kept off some node, and [`unconfirmed`] counts those that it had to let go.
//! [`namespaces`] looks at the namespaces themselves, and [`owners`] tells workloads of their Pods' holds. [`remake`] deletes
//! a Pod that refgate has made unable to start.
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
mod remake;
mod report;
mod schedule;
#[cfg(test)]
mod simulation;
mod steered;
mod unconfirmed;
mod unheld;
mod watches;

use crate::{
    cluster::{Api, scope::Notice},
    confirm::Checker,
    model::verdict::decide::Wake,
    telemetry::readiness::Starting,
};
use messages::{Done, Input, Task};
use namespaces::NamespaceChanges;
use owners::Owners;
use release::Releaser;
use remake::Remaker;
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
    pub notices: mpsc::Receiver<Notice>,
}

impl Controller {
    /// Returns only if a part of it has panicked, so that the process can be restarted.
    pub async fn run(mut self, starting: Starting) {
        let (sender, mut inputs) = mpsc::channel(256);
        let mut watches = watches::Watches::new(self.api.clone(), sender);
        let namespaces = &self.checker.namespaces;
        namespaces.started().await;
        let remaker = Remaker::new(self.api.clone());
        let releaser = Arc::new(Releaser { api: self.api.clone(), checker: self.checker.clone(), remaker });
        let lists = watches.held(&releaser);
        watches.unconfirmed(namespaces);
        let lasting_holds = watches.owners();
        watches.peers(&self.namespace, &self.service);

        let mut schedule = Schedule::new(self.replica, lists, self.resync, Instant::now());
        let (mut owners, mut changes) = (Owners::default(), NamespaceChanges::default());
        let (mut running, mut ticks) = (JoinSet::new(), interval(Duration::from_secs(1)));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            while let Some((ticket, task)) = schedule.next_task(Instant::now()) {
                let releaser = releaser.clone();
                running.spawn(async move {
                    releaser.api.throttle.wait(ticket.namespace()).await;
                    (ticket, run(&releaser, task).await)
                });
            }
            if schedule.has_listed() && self.checker.resources.has_started() {
                starting.done();
            }
            tokio::select! {
                Some(input) = inputs.recv() => {
                    if matches!(input, Input::Seen(_)) {
                        self.checker.downtime.alert();
                    }
                    schedule.take(input, Instant::now());
                }
                Some(notice) = self.notices.recv() => {
                    if matches!(notice, Notice::Changed { wake: Wake::Resource(_), .. }) {
                        self.checker.downtime.alert();
                    }
                    schedule.take(Input::Heard(notice), Instant::now());
                }
                Some(result) = running.join_next() => match result {
                    Ok((ticket, done)) => schedule.finish(ticket, done, Instant::now()),
                    Err(_) => return,
                },
                () = sleep_until(schedule.next_due()) => {}
                _ = ticks.tick() => {
                    let (clock, now) = (self.api.clock.now(), Instant::now());
                    report::publish(&schedule, releaser.checker.resources.catalog().producers, clock);
                    let busy = BTreeSet::from_iter(schedule.workloads().map(|workload| &workload.id.namespace));
                    let ours = BTreeSet::from_iter(busy.iter().filter(|name| schedule.goes_first(name)));
                    let held = schedule.explained().filter(|(workload, _)| ours.contains(&&workload.id.namespace));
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

async fn run(releaser: &Releaser, task: Task) -> Done {
    let api = &releaser.api;
    match task {
        Task::Check { workload, plan } => releaser.check(workload, plan).await,
        Task::Report { workload, waiting, why } => report::say_why(api, &workload, waiting, &why).await,
        Task::Close { workload, ending } => report::close(api, &workload, ending).await,
        Task::Event { draft, attempt } => report::record(api, draft, attempt).await,
    }
}
