//! The flags of `serve` that bear on a verdict. The commands read them back from the installed Deployment.

use crate::{
    cluster::{Api, follow::namespaces::Namespaces, servers::discovery::Servers},
    gather::Checker,
    model::{
        Policy, ResourceType,
        manifests::catalog,
        needs::{
            catalog::Catalog,
            policy::{JobHold, OnTimeout, StaleNodeAction, parse_duration},
        },
        rollout::declared::Declared,
    },
};
use clap::{Args, Command, FromArgMatches};
use std::time::Duration;

#[derive(Args, Clone)]
pub struct Settings {
    /// Default for refgate.dev/timeout
    #[arg(long, default_value = "10m", value_parser = parse_duration, value_name = "DURATION")]
    timeout: Duration,
    /// Default for refgate.dev/on-timeout: safe, hold or release
    #[arg(long, default_value = "safe", value_name = "POLICY")]
    on_timeout: OnTimeout,
    /// How long to wait for what may be missing by design
    #[arg(long, default_value = "10s", value_parser = parse_duration, value_name = "DURATION")]
    grace_period: Duration,
    /// Default for refgate.dev/job-hold: pods or suspend
    #[arg(long, default_value = "pods", value_name = "HOW")]
    pub job_hold: JobHold,
    /// What to do about nodes that hold a stale copy: avoid, steer, warn or off
    #[arg(long, default_value = "avoid", value_name = "ACTION")]
    stale_nodes: StaleNodeAction,
    /// A label with a different value on each node, to steer by; Karpenter needs one [default: steer by name]
    #[arg(long, value_name = "KEY")]
    node_label: Option<String>,
    /// Wait for the controller that writes a Secret or ConfigMap to sync its latest change: true or false
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set, hide_possible_values = true, value_name = "BOOL")]
    wait_for_producers: bool,
    /// How long after its latest write an installer may still be sending the rest; 0 turns that wait off
    #[arg(long, default_value = "4s", value_parser = parse_duration, value_name = "DURATION")]
    settle: Duration,
    /// How long to wait for a producer that Helm's record shows is about to change; 0 never reads the record
    #[arg(long, default_value = "30s", value_parser = parse_duration, value_name = "DURATION")]
    helm_look_ahead: Duration,
    /// A field manager whose Jobs and Pods come from manifests, though it does not apply them; may be repeated
    #[arg(long, value_name = "MANAGER")]
    installer: Vec<String>,
    /// More kinds of producer, as JSON in the form of the chart's value producers
    #[arg(long, value_name = "DECLARATIONS")]
    pub producers: Option<Declared>,
    /// What refgate.dev/wait-for may name, such as jobs.batch,cluster:nodes; may be empty [default: as in the chart]
    #[arg(long, value_delimiter = ',', num_args = 0..=1, value_name = "RESOURCES")]
    wait_for_resources: Option<Vec<ResourceType>>,
    /// The only namespaces that refgate has access to, separated by commas [default: all]
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    pub namespaces: Vec<String>,
}

impl Settings {
    /// From a container's arguments, of which it passes over those that are not settings.
    pub fn read(arguments: &[String]) -> Result<Self, clap::Error> {
        let command = Self::augment_args(Command::new("serve")).no_binary_name(true).args_override_self(true);
        let is_ours = |flag: &str| command.get_arguments().any(|known| known.get_long() == flag.split('=').next());
        let mut keeps = false;
        let ours = Vec::from_iter(arguments.iter().filter(|argument| {
            keeps = argument.strip_prefix("--").map_or(keeps && !argument.starts_with('-'), is_ours);
            keeps
        }));
        Self::from_arg_matches(&command.try_get_matches_from(ours)?)
    }

    pub fn checker(self, api: Api, servers: Servers) -> Checker {
        let policy = Policy {
            timeout: self.timeout,
            grace: self.grace_period,
            on_timeout: self.on_timeout,
            stale_nodes: self.stale_nodes,
            node_label: self.node_label.map(|label| &*label.leak()),
            waits_for_producers: self.wait_for_producers,
            settle: self.settle,
            look_ahead: self.helm_look_ahead,
            installers: self.installer.leak(),
        };
        let listed = self.wait_for_resources.unwrap_or_else(|| catalog::assumed(Declared::default()).listed);
        let catalog = Catalog::new(listed, self.producers.unwrap_or_default());
        Checker::new(api.clone(), servers, Namespaces::new(api, self.namespaces.into_iter().collect()), policy, catalog)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read_back_from_among_the_flags_of_any_release() {
        let arguments = "serve --port=1 --timeout=2m --of-a-later-release 5 --settle 1s -n other --wait-for-resources --namespaces=a,b";
        let settings = Settings::read(&Vec::from_iter(arguments.split(' ').map(String::from))).unwrap();
        assert_eq!([settings.timeout, settings.settle, settings.grace_period], [120, 1, 10].map(Duration::from_secs));
        assert_eq!(
            (settings.wait_for_resources, settings.namespaces),
            (Some(Vec::new()), vec!["a".into(), "b".into()])
        );
    }
}
