//! What passes between the watches, the schedule and the tasks.

use crate::{
    cluster::{
        client::barrier::ReadBarrier,
        scope::{Notice, WatchId},
        write::events::EventDraft,
    },
    model::{
        Reason, Version,
        hold::{
            ending::Ending,
            workload::{HeldWorkload, Waiting, Why},
        },
        verdict::{
            decide::Wake,
            evidence::{Pins, Progress},
        },
    },
};

use std::{collections::BTreeSet, sync::Arc, time::Duration};
use tokio::time::Instant;

pub enum Input {
    /// It is held, or something of its hold is left to tidy up.
    Seen(Box<HeldWorkload>),
    /// By UID: it needs nothing more from refgate, or is being deleted.
    Settled(String),
    /// By UID: it no longer matches its watch. It may have been deleted, or have gone to a node, or have lost its label.
    Left(String),
    Listing(WatchId),
    /// What that watch covers, and has not delivered since its list began, has left it.
    Listed(WatchId),
    /// Something that a verdict may have named has happened.
    Heard(Notice),
    Peers(Vec<String>),
}

/// What a watch has to say.
pub enum Message {
    Input(Input),
    /// An Event about something that is not held. Each replica notices it, so only the one that goes first writes it.
    Noticed(EventDraft),
    /// An Event about something that this replica alone has done.
    Did(EventDraft),
}

pub enum Task {
    /// Release it if its check passes, or take refgate's marks off one that something else has released.
    Check { workload: Arc<HeldWorkload>, plan: Plan },
    /// Have the condition say why it waits.
    Report { workload: Arc<HeldWorkload>, waiting: Waiting, why: Why },
    /// Turn the condition `True`. There is an `ending` if this replica made the release.
    Close { workload: Arc<HeldWorkload>, ending: Option<Ending> },
}

pub struct Plan {
    pub barrier: ReadBarrier,
    pub earlier: Option<Arc<Earlier>>,
    /// Whether to read the Pod or Job again first.
    pub refresh: bool,
    pub relabel: bool,
    pub first_seen: Instant,
    pub waited_for: Option<Reason>,
}

/// What one check of a Pod passes on to the next, and the needs that it is for.
pub struct Earlier {
    pub needs_hash: u64,
    /// The pins, if a cache was found to be behind them.
    pub pins: Option<Pins>,
    pub progress: Progress,
}

pub struct Done {
    pub outcome: Outcome,
    /// The Pod or Job, if the task read it again.
    pub current: Option<Box<HeldWorkload>>,
    pub events: Vec<(EventDraft, Occasion)>,
}

pub enum Outcome {
    Held(Box<Holding>),
    /// There is an `ending` if the condition has to say so.
    Released {
        version: Version,
        ending: Option<Ending>,
    },
    Reported(Waiting, Version),
    Closed(Version),
    /// The label was put back, or the attempt was refused.
    Relabelled,
    /// The API refused the write, although the object was as expected.
    Refused(String),
    /// The object was not as expected, or could not be read.
    Outdated,
    Gone,
}

pub struct Holding {
    /// What the condition ought to say.
    pub waiting: Waiting,
    pub why: Why,
    pub wake: BTreeSet<Wake>,
    /// How old it was at the verdict, which is what a [`Wake::At`] counts from.
    pub age: Duration,
    pub earlier: Option<Arc<Earlier>>,
}

/// Why an Event is written, which decides how it is limited.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    Change,
    /// A hold ends only once, so this is never dropped.
    Ending,
    /// A Job's copy of an Event that many of its Pods may have.
    Echo,
}

impl From<Outcome> for Done {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, current: None, events: Vec::new() }
    }
}
