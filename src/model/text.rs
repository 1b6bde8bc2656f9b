//! Keeps users' text harmless and short on its way into a header, a log line, an Event or a terminal.

use std::time::Duration;

/// A name is at most 253 bytes, so only text that is no name gets cut.
const QUOTED_BYTES: usize = 256;

/// In quotes, with control characters escaped.
pub fn quote(text: &str) -> String {
    format!("{:?}", shorten(text, QUOTED_BYTES))
}

/// With control and other invisible characters escaped, but without quotes.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '"' | '\'' | '\\' => out.push(c),
            _ => out.extend(c.escape_debug()),
        }
    }
    out
}

/// At most `limit` bytes, with `...` where something was cut.
pub fn shorten(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    // `format!` would allocate twice the room, and each held Pod keeps two such texts.
    [&text[..text.floor_char_boundary(limit.saturating_sub(3))], "..."].concat()
}

/// Joins the first `most` items and counts the rest.
pub fn some_of<S: AsRef<str>>(items: impl IntoIterator<Item = S>, most: usize, separator: &str) -> String {
    let mut items = items.into_iter();
    let mut shown: Vec<String> = items.by_ref().take(most).map(|item| item.as_ref().to_owned()).collect();
    match items.count() {
        0 => {}
        rest => shown.push(format!("and {rest} more")),
    }
    shown.join(separator)
}

/// The candidate that `typed` is most likely a typo of.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    if typed.len() > QUOTED_BYTES {
        return None;
    }
    let folded = typed.to_lowercase();
    let tolerance = (typed.len() / 3).clamp(1, 3);
    candidates
        .into_iter()
        .filter(|candidate| *candidate != typed)
        .map(|candidate| (strsim::osa_distance(&folded, &candidate.to_lowercase()), candidate))
        .filter(|(distance, _)| *distance <= tolerance)
        .min()
        .map(|(_, candidate)| candidate)
}

/// In the form that the annotations take: `1h30m`.
pub fn duration(duration: Duration) -> String {
    let seconds = duration.as_secs();
    if seconds == 0 && !duration.is_zero() {
        return format!("{}ms", duration.as_millis());
    }
    let units = [(seconds / 3600, "h"), (seconds / 60 % 60, "m"), (seconds % 60, "s")];
    let text: String =
        units.iter().filter(|(count, _)| *count > 0).map(|(count, unit)| format!("{count}{unit}")).collect();
    if text.is_empty() { "0s".into() } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped() {
        assert_eq!(quote("a\n\u{1b}[2J\""), r#""a\n\u{1b}[2J\"""#);
        assert_eq!(printable("\"a\"\r\u{202e}é"), r#""a"\r\u{202e}é"#);
    }

    #[test]
    fn shortening_keeps_characters_whole() {
        assert_eq!(shorten("ééééé", 8), "éé...");
        assert_eq!(shorten("abc", 3), "abc");
    }

    #[test]
    fn shortened_text_takes_no_more_memory_than_its_limit() {
        assert!(shorten(&"x".repeat(5000), 1024).capacity() <= 1024);
    }

    #[test]
    fn a_long_list_ends_with_a_count() {
        assert_eq!(some_of(["a", "b", "c", "d"], 2, ", "), "a, b, and 2 more");
    }

    #[test]
    fn only_near_names_are_suggested() {
        assert_eq!(nearest("pasword", ["user", "password"]), Some("password"));
        assert_eq!(nearest("PASSWORD", ["password"]), Some("password"));
        assert_eq!(nearest("token", ["user", "password"]), None);
    }

    #[test]
    fn durations_read_as_they_are_typed() {
        for (millis, want) in [(0, "0s"), (250, "250ms"), (90_000, "1m30s"), (600_000, "10m"), (5_400_000, "1h30m")] {
            assert_eq!(duration(Duration::from_millis(millis)), want);
        }
    }
}
