//! Finds the name that was probably meant, without comparing the typed one with every other.

/// A set of up to this many names is searched in full.
const FEW: usize = 64;
/// In a larger set, this many names are tried on each side of the typed one.
const REACH: usize = 8;

/// A typo leaves either the start or the end of a name alone. So the name that was meant sorts close to it, when the
/// names are read either forwards or backwards.
#[derive(Default)]
pub struct Names {
    forwards: Vec<String>,
    /// Each name reversed, with its position in `forwards`.
    backwards: Vec<(String, usize)>,
}

impl Names {
    pub fn new<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        let mut forwards: Vec<String> = names.into_iter().map(Into::into).collect();
        forwards.sort_by_cached_key(|name| name.to_lowercase());
        let mut backwards: Vec<_> = forwards.iter().map(|name| reversed(name)).zip(0..).collect();
        backwards.sort_unstable();
        Self { forwards, backwards }
    }

    /// The names that are worth comparing with `typed`.
    pub fn around(&self, typed: &str) -> Vec<&str> {
        let count = self.forwards.len();
        let positions: Vec<_> = if count <= FEW {
            (0..count).collect()
        } else {
            let window = |middle: usize| middle.saturating_sub(REACH)..count.min(middle + REACH);
            let (start, end) = (typed.to_lowercase(), reversed(typed));
            let by_end = window(self.backwards.partition_point(|(name, _)| *name < end));
            let by_start = window(self.forwards.partition_point(|name| name.to_lowercase() < start));
            by_start.chain(by_end.map(|index| self.backwards[index].1)).collect()
        };
        let names = positions.into_iter().map(|position| self.forwards[position].as_str());
        names.filter(|name| name.len().abs_diff(typed.len()) <= 3).collect()
    }
}

fn reversed(name: &str) -> String {
    name.to_lowercase().chars().rev().collect()
}

/// Whether two names differ as a slip of the fingers would make them, and not as the members of a family do: `shard-1`
/// and `shard-2`, or `db-ro` and `db-rw`. It decides where the absence alone is no sign of a mistake.
pub fn is_slip(typed: &str, other: &str) -> bool {
    let (typed, other) = (typed.to_lowercase(), other.to_lowercase());
    let [typed, other] = [&typed, &other].map(|name| name.split(['-', '_', '.']).collect::<Vec<_>>());
    let start = typed.iter().zip(&other).take_while(|(one, other)| one == other).count();
    let (typed, other) = (&typed[start..], &other[start..]);
    let end = typed.iter().rev().zip(other.iter().rev()).take_while(|(one, other)| one == other).count();
    // These are the words in which the two differ.
    let [typed, other] = [typed, other].map(|words| words[..words.len() - end].concat());
    let letters = |text: &str| text.replace(|c: char| c.is_ascii_digit(), "");
    let tolerance = match typed.len().max(other.len()) {
        _ if letters(&typed) == letters(&other) => 0,
        ..3 => 0,
        3..8 => 1,
        _ => 2,
    };
    strsim::osa_distance(&typed, &other) <= tolerance
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::seeded;
    use proptest::prelude::*;

    #[test]
    fn a_slip_is_told_from_a_sibling() {
        for (typed, other, want) in [
            ("mail-setings", "mail-settings", true),
            ("signing_key", "signing-key", true),
            ("apikey", "API_KEY", true),
            ("app-tsl", "app-tls", true),
            ("shard-1", "shard-2", false),
            ("cache2", "cache", false),
            ("db-ro", "db-rw", false),
            ("pool.min", "pool.max", false),
            ("app-ca", "app", false),
            ("argocd-dex-server-tls", "argocd-server-tls", false),
        ] {
            assert_eq!(is_slip(typed, other), want, "{typed}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn a_name_that_lacks_a_letter_is_found_among_many(names in prop::collection::vec("[a-z]{12}", 200), at in 0usize..12) {
            let mut typed = names[0].clone();
            typed.remove(at);
            prop_assert!(Names::new(names.iter().map(String::as_str)).around(&typed).contains(&names[0].as_str()));
        }
    }
}
