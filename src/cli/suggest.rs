//! Writes the commands that refgate suggests. People paste them, so each has to reach the cluster that was asked.

use crate::model::{names, text};

/// Holds the flags that chose the cluster and the user.
pub struct Suggester(pub Vec<String>);

impl Suggester {
    pub fn command(&self, start: &str, arguments: &[&str]) -> String {
        let mut line = start.to_owned();
        for word in arguments.iter().copied().chain(self.0.iter().map(String::as_str)) {
            line += &format!(" {}", shell_word(word));
        }
        line
    }

    /// The command for one object, which is `KIND/NAME`.
    pub fn on(&self, start: &str, target: &str, namespace: &str) -> String {
        self.command(start, &[target, "-n", namespace])
    }

    /// The command that opts a namespace in.
    pub fn label(&self, namespace: &str, mode: &str) -> String {
        self.command("kubectl label namespace", &[namespace, &format!("{}={mode}", names::ENABLED)])
    }
}

/// The name in an owner reference can be any text.
fn shell_word(word: &str) -> String {
    let is_plain = !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:=@".contains(c));
    if is_plain { word.into() } else { format!("'{}'", text::printable(word).replace('\'', r"'\''")) }
}
