//! Releases held Pods and Jobs.
//!
//! Watches feed [`Input`]s to one synchronous [`Schedule`], which knows what is held and what is due. It hands out
//! [`Task`]s, a bounded number at a time, and takes back their results. Everything in it can be rebuilt from the
//! cluster, and every write is guarded, so any replica can take any Pod and a restart loses nothing.

mod fair;
mod index;
mod peers;
mod schedule;
mod tasks;
mod unheld;
mod watches;

use crate::{
    cluster::{Api, scope::Namespaces},
    confirm::Checker,
    telemetry::readiness::Starting,
};
use schedule::Schedule;
use std::sync::Arc;
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep_until},
};

pub struct Controller {
    pub api: Api,
    pub checker: Arc<Checker>,
    pub namespaces: Arc<Namespaces>,
    /// refgate's own namespace, Service and Pod, by which it finds the other replicas.
    pub namespace: String,
    pub service: String,
    pub replica: String,
}

impl Controller {
    /// Returns only if a part of it has panicked, so that the process can be restarted.
    pub async fn run(self, starting: Starting) {
        let controller = Arc::new(self);
        let (sender, mut inputs) = mpsc::channel(256);
        let mut feeds = watches::start(&controller, sender);
        let mut schedule = Schedule::new(controller.replica.clone(), controller.checker.defaults, Instant::now());
        let mut running = JoinSet::new();
        loop {
            while let Some(task) = schedule.next_task(Instant::now()) {
                running.spawn(task.run(controller.clone()));
            }
            if schedule.has_listed() {
                starting.done();
            }
            tokio::select! {
                Some(input) = inputs.recv() => {
                    if let Some(arrival) = schedule.take(input, Instant::now()) {
                        let checker = controller.checker.clone();
                        tokio::spawn(async move {
                            // The check's own read takes longest, so it goes out first.
                            tokio::task::yield_now().await;
                            checker.anticipate(&arrival);
                        });
                    }
                }
                Some(result) = running.join_next() => match result {
                    Ok(done) => schedule.finish(done, Instant::now()),
                    Err(_) => return,
                },
                () = sleep_until(schedule.next_due()) => {}
                _ = feeds.join_next() => return,
            }
        }
    }
}
