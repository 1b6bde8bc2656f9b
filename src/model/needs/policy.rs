//! The settings that apply to one Pod, and how long each kind of hold lasts under them.

use std::{str::FromStr, time::Duration};

/// The longest that a Pod whose absence may be an outage is held.
pub const BRIEF: Duration = Duration::from_secs(60);

/// An installer's writes prolong the wait for the rest of its apply, but only those within this time of the first.
pub const LONGEST_APPLY: Duration = Duration::from_secs(30);

/// How long a finding holds a Pod, from the shortest to the longest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Hold {
    NotAtAll,
    Settle,
    /// Probably a race, but possibly by design.
    Grace,
    LookAhead,
    Brief,
    /// Kubernetes would fail loudly too, so letting go is the same as not having refgate.
    Timeout,
    /// Letting go would start a container with the wrong data.
    UntilResolved,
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
    /// How long after its latest write an installer may still be sending the rest. Zero turns that wait off.
    pub settle: Duration,
    /// The same, where Helm's record shows that a producer is still to come.
    pub look_ahead: Duration,
    /// Field managers whose Jobs and Pods come from manifests, though their writes do not show it.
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

    /// How long it lasts, if it ends by time at all. None that does is longer than the timeout.
    pub fn length(&self, hold: Hold) -> Option<Duration> {
        let length = match hold {
            Hold::NotAtAll => Duration::ZERO,
            Hold::Settle => self.settle,
            Hold::Grace => self.grace,
            Hold::LookAhead => self.look_ahead,
            Hold::Brief => BRIEF,
            Hold::Timeout => self.timeout,
            Hold::UntilResolved if self.on_timeout == OnTimeout::Release => self.timeout,
            Hold::UntilResolved => return None,
        };
        Some(length.min(self.timeout))
    }

    /// Whether it still holds once it has lasted this long.
    pub fn holds(&self, hold: Hold, lasted: Duration) -> bool {
        self.length(hold).is_none_or(|length| lasted < length)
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
    fn only_release_ends_every_hold_and_none_outlasts_the_timeout() {
        for (on_timeout, timeout, want) in [
            (OnTimeout::Safe, 600, [Some(10), Some(60), Some(600), None]),
            (OnTimeout::Safe, 15, [Some(10), Some(15), Some(15), None]),
            (OnTimeout::Release, 600, [Some(10), Some(60), Some(600), Some(600)]),
        ] {
            let policy = Policy { on_timeout, timeout: Duration::from_secs(timeout), ..Policy::default() };
            let got = [Hold::Grace, Hold::Brief, Hold::Timeout, Hold::UntilResolved]
                .map(|hold| policy.length(hold).map(|length| length.as_secs()));
            assert_eq!(got, want, "{on_timeout:?}");
        }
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
