//! The settings that apply to one Pod, and how long each kind of finding holds under them.

use jiff::Timestamp;
use std::{str::FromStr, time::Duration};

/// The first three are in order of strictness.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Hold {
    /// Probably a race, but possibly by design.
    Grace,
    /// Kubernetes would fail loudly too, so letting go is the same as not having refgate.
    Timeout,
    /// Letting go would start a container with the wrong data.
    UntilResolved,
    /// refgate has inferred a wait that nobody asked for, so it has a deadline whatever else happens.
    Inferred(Deadline),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Deadline {
    pub limit: Limit,
    /// How long before the Pod's creation the time began to run. So a wait that never ends delays only the first Pods.
    pub head_start: Duration,
    /// Whether `on-timeout: hold` removes it.
    pub can_be_lifted: bool,
}

/// From the shortest to the longest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Limit {
    NotHeld,
    /// Not held either, because the Pod only replaces one of an earlier revision.
    Superseded,
    Settle,
    LookAhead,
    Grace,
    /// For a Pod whose absence may be an outage.
    Brief,
    Timeout,
}

impl Hold {
    /// For an error that only keeps refgate from inferring a wait.
    pub const BRIEFLY: Self =
        Hold::Inferred(Deadline { limit: Limit::Grace, head_start: Duration::ZERO, can_be_lifted: false });
    pub const SUPERSEDED: Self =
        Hold::Inferred(Deadline { limit: Limit::Superseded, head_start: Duration::ZERO, can_be_lifted: true });

    /// A wait that counts from `start`, or from the Pod's creation if that is earlier.
    pub fn counted_from(start: Timestamp, created: Timestamp, limit: Limit, can_be_lifted: bool) -> Self {
        let head_start = created.duration_since(start).try_into().unwrap_or_default();
        Hold::Inferred(Deadline { limit, head_start, can_be_lifted })
    }

    pub fn limit(self) -> Limit {
        match self {
            Hold::Grace => Limit::Grace,
            Hold::Timeout | Hold::UntilResolved => Limit::Timeout,
            Hold::Inferred(deadline) => deadline.limit,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OnTimeout {
    Safe,
    Hold,
    Release,
}

impl FromStr for OnTimeout {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "safe" => Ok(Self::Safe),
            "hold" => Ok(Self::Hold),
            "release" => Ok(Self::Release),
            _ => Err("write safe, hold or release"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StaleNodeAction {
    Avoid,
    /// The same, but a Pod that only stale nodes fit is steered too, for an autoscaler to add a node.
    Steer,
    Warn,
    Off,
}

impl FromStr for StaleNodeAction {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "avoid" => Ok(Self::Avoid),
            "steer" => Ok(Self::Steer),
            "warn" => Ok(Self::Warn),
            "off" => Ok(Self::Off),
            _ => Err("write avoid, steer, warn or off"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobHold {
    Pods,
    Suspend,
}

impl FromStr for JobHold {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "pods" => Ok(Self::Pods),
            "suspend" => Ok(Self::Suspend),
            _ => Err("write pods or suspend"),
        }
    }
}

/// The settings that an annotation can change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Overrides {
    pub timeout: Option<Duration>,
    pub on_timeout: Option<OnTimeout>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    pub timeout: Duration,
    pub grace: Duration,
    pub on_timeout: OnTimeout,
    pub stale_nodes: StaleNodeAction,
    /// A label with a different value on each node, to steer by.
    pub node_label: Option<&'static str>,
    pub waits_for_producers: bool,
    /// How long after it has changed a workload an installer may still be sending the rest. Zero turns that wait off.
    pub settle: Duration,
    /// The same, where Helm's record shows that a producer is still to come.
    pub look_ahead: Duration,
    /// Field managers to treat as installers, beside the known ones.
    pub installers: &'static [String],
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(600),
            grace: Duration::from_secs(10),
            on_timeout: OnTimeout::Safe,
            stale_nodes: StaleNodeAction::Avoid,
            node_label: None,
            waits_for_producers: true,
            settle: Duration::from_secs(4),
            look_ahead: Duration::from_secs(30),
            installers: &[],
        }
    }
}

impl Policy {
    /// The only place where settings are combined: first the installation's with a namespace's, and then with a Pod's.
    pub fn resolve(wider: Policy, own: Overrides) -> Self {
        Self {
            timeout: own.timeout.unwrap_or(wider.timeout),
            on_timeout: own.on_timeout.unwrap_or(wider.on_timeout),
            ..wider
        }
    }

    /// The age at which a finding stops holding, if it ever does.
    pub fn expiry(&self, hold: Hold) -> Option<Duration> {
        match (self.on_timeout, hold) {
            (OnTimeout::Hold, Hold::Inferred(Deadline { can_be_lifted: true, .. })) => None,
            (_, Hold::Inferred(deadline)) => Some(self.length(deadline.limit).saturating_sub(deadline.head_start)),
            (OnTimeout::Hold, _) | (OnTimeout::Safe, Hold::UntilResolved) => None,
            _ => Some(self.length(hold.limit())),
        }
    }

    /// None is longer than the timeout.
    pub fn length(&self, limit: Limit) -> Duration {
        let length = match limit {
            Limit::NotHeld | Limit::Superseded => Duration::ZERO,
            Limit::Settle => self.settle,
            Limit::LookAhead => self.look_ahead,
            Limit::Grace => self.grace,
            Limit::Brief => Duration::from_secs(60),
            Limit::Timeout => self.timeout,
        };
        length.min(self.timeout)
    }

    pub fn holds(&self, hold: Hold, age: Duration) -> bool {
        self.expiry(hold).is_none_or(|expiry| age < expiry)
    }

    /// The next age at which the passing of time alone changes something: an expiry, or the Warning at the timeout.
    pub fn next_change(&self, holds: impl IntoIterator<Item = Hold>, age: Duration) -> Option<Duration> {
        let moments = holds.into_iter().filter_map(|hold| self.expiry(hold)).chain([self.timeout]);
        moments.filter(|moment| *moment > age).min()
    }
}

pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    const FORM: &str = "write a duration such as 90s, 10m or 1h30m";
    /// Ten years, so that adding one to a time cannot overflow.
    const LONGEST: Duration = Duration::from_secs(87_600 * 3600);
    let duration = match text.trim() {
        "0" => Duration::ZERO,
        text => text.parse::<jiff::SignedDuration>().ok().and_then(|signed| signed.try_into().ok()).ok_or(FORM)?,
    };
    Some(duration).filter(|duration| *duration <= LONGEST).ok_or("write a duration of 87600h or less")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_policy_lets_go_when_the_manual_says() {
        let table = [
            (OnTimeout::Safe, [Some(10), Some(600), None]),
            (OnTimeout::Hold, [None, None, None]),
            (OnTimeout::Release, [Some(10), Some(600), Some(600)]),
        ];
        for (on_timeout, want) in table {
            let policy = Policy { on_timeout, ..Policy::default() };
            let got = [Hold::Grace, Hold::Timeout, Hold::UntilResolved]
                .map(|hold| policy.expiry(hold).map(|at| at.as_secs()));
            assert_eq!(got, want, "{on_timeout:?}");
        }
    }

    #[test]
    fn the_next_change_is_the_nearest_expiry_or_the_timeout() {
        let next = |hold, age| Policy::default().next_change([hold], Duration::from_secs(age)).map(|at| at.as_secs());
        assert_eq!(
            [next(Hold::Grace, 4), next(Hold::UntilResolved, 4), next(Hold::UntilResolved, 600)],
            [Some(10), Some(600), None]
        );
    }

    #[test]
    fn durations_are_read_as_people_type_them() {
        for (text, seconds) in
            [("90s", 90), ("10m", 600), ("1h30m", 5400), (" 1h 30m\r\n", 5400), ("1.5h", 5400), ("0", 0)]
        {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
        for bad in ["", "90", "-5s", "5s ago", "soon", "1x", "87601h"] {
            assert!(parse_duration(bad).is_err(), "{bad}");
        }
    }
}
