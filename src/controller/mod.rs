//! Releases held Pods and Jobs. It uses `gather` and what that uses, and knows nothing of the webhook.
//!
//! ```text
//! watches ── Input ──> schedule ── Task ──> release: check, and remove the gate
//!                       ^    │              report: write the condition
//!                       │  index                │
//!                       └──────── Done ─────────┴──> events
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
mod events;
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
    cluster::{Api, scope::Notice, write::events::EventDraft},
    gather::Checker,
    model::verdict::decide::Wake,
    telemetry::readiness::Starting,
};
use event_limits::REPEAT_AFTER;
use events::Events;
use messages::{Done, Input, Message, Occasion, Task};
use namespaces::NamespaceChanges;
use owners::{LastingHold, Owners};
use release::Releaser;
use remake::Remaker;
use schedule::Schedule;
use std::{collections::BTreeSet, sync::Arc, time::Duration};
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, MissedTickBehavior, interval, interval_at, sleep_until},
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
    pub async fn run(self, starting: Starting) {
        let Self { api, checker, namespace, service, replica, resync, mut notices } = self;
        checker.namespaces.started().await;
        let releaser =
            Arc::new(Releaser { api: api.clone(), checker: checker.clone(), remaker: Remaker::new(api.clone()) });
        let (sender, mut messages) = mpsc::channel(256);
        let mut watches = watches::Watches::new(api, sender);
        let lists = watches.held(&releaser);
        watches.unconfirmed(&checker.namespaces);
        watches.peers(&namespace, &service);
        let mut work = Work {
            schedule: Schedule::new(replica, lists, resync, Instant::now()),
            events: Events::new(),
            owners: Owners::default(),
            lasting_holds: watches.owners(),
            changes: NamespaceChanges::default(),
            releaser: releaser.clone(),
        };

        let mut tasks = JoinSet::new();
        let mut writes = JoinSet::new();
        let mut repeats = interval_at(Instant::now() + REPEAT_AFTER, REPEAT_AFTER);
        let mut ticks = interval(Duration::from_secs(1));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            while let Some((ticket, task)) = work.schedule.next_task(Instant::now()) {
                let releaser = releaser.clone();
                tasks.spawn(async move {
                    releaser.api.throttle.wait(ticket.namespace()).await;
                    (ticket, run(&releaser, task).await)
                });
            }
            while let Some((slot, event)) = work.events.next(Instant::now(), |it| work.schedule.has_checks_queued(it)) {
                let releaser = releaser.clone();
                writes.spawn(async move { (slot, event.write(&releaser.api).await) });
            }
            if work.schedule.has_listed() && checker.resources.has_started() {
                starting.done();
            }
            tokio::select! {
                Some(message) = messages.recv() => work.take(message),
                Some(notice) = notices.recv() => work.take(Message::Input(Input::Heard(notice))),
                Some(result) = tasks.join_next() => {
                    let Ok((ticket, mut done)) = result else { return };
                    work.send(std::mem::take(&mut done.events));
                    work.schedule.finish(ticket, done, Instant::now());
                }
                Some(result) = writes.join_next() => {
                    let Ok((slot, failed)) = result else { return };
                    work.events.finish(slot, failed, Instant::now());
                }
                () = sleep_until(work.schedule.next_due()) => {}
                _ = ticks.tick() => work.tick(),
                _ = repeats.tick() => work.send(report::lasting_events(&work.schedule)),
                () = checker.resources.started(), if !checker.resources.has_started() => {}
                () = watches.one_has_ended() => return,
            }
        }
    }
}

struct Work {
    schedule: Schedule,
    events: Events,
    owners: Owners,
    lasting_holds: mpsc::UnboundedSender<LastingHold>,
    changes: NamespaceChanges,
    releaser: Arc<Releaser>,
}

impl Work {
    fn take(&mut self, message: Message) {
        let now = Instant::now();
        match message {
            Message::Input(input) => {
                if matches!(input, Input::Seen(_) | Input::Heard(Notice::Changed { wake: Wake::Resource(_), .. })) {
                    self.releaser.checker.downtime.alert();
                }
                self.schedule.take(input, now);
            }
            Message::Noticed(draft) if self.schedule.goes_first(&draft.about.namespace) => {
                self.events.send(draft, Occasion::Change, now);
            }
            Message::Noticed(_) => {}
            Message::Did(draft) => self.events.send(draft, Occasion::Ending, now),
        }
    }

    fn send(&mut self, events: Vec<(EventDraft, Occasion)>) {
        for (draft, occasion) in events {
            self.events.send(draft, occasion, Instant::now());
        }
    }

    fn tick(&mut self) {
        tracing::trace!("the controller has ticked");
        let checker = self.releaser.checker.clone();
        let clock = self.releaser.api.clock.now();
        let now = Instant::now();
        self.events.tick(now);
        report::publish(&self.schedule, checker.resources.catalog().producers, clock);

        let busy = BTreeSet::from_iter(self.schedule.workloads().map(|workload| &workload.id.namespace));
        let ours = BTreeSet::from_iter(busy.iter().copied().filter(|name| self.schedule.goes_first(name)));
        let held = self.schedule.explained().filter(|(workload, _)| ours.contains(&workload.id.namespace));
        for hold in self.owners.due(held, clock, now) {
            let _ = self.lasting_holds.send(hold);
        }
        checker.namespaces.keep_following(busy.into_iter().cloned().collect());
        for message in self.changes.take(&checker.namespaces, now) {
            self.take(message);
        }
    }
}

async fn run(releaser: &Releaser, task: Task) -> Done {
    let api = &releaser.api;
    match task {
        Task::Check { workload, plan } => releaser.check(workload, plan).await,
        Task::Report { workload, waiting, why } => report::say_why(api, &workload, waiting, &why).await,
        Task::Close { workload, ending } => report::close(api, &workload, ending).await,
    }
}
