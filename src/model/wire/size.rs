//! Measures JSON before it is parsed. As a tree, a value can take a hundred times its size as text.

/// Measuring stops past this depth, so a caller has to refuse what is deeper.
pub const DEEPEST: usize = 128;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct JsonSize {
    /// Of all its arrays together. An empty one counts as one.
    pub elements: usize,
    /// The same of its objects.
    pub members: usize,
    pub depth: usize,
}

impl JsonSize {
    pub fn of(json: &[u8]) -> Self {
        let mut size = Self::default();
        let mut open = Vec::new();
        let mut bytes = json.iter();
        while size.depth <= DEEPEST
            && let Some(byte) = bytes.next()
        {
            match byte {
                b'"' => skip_string(&mut bytes),
                b'{' | b'[' => {
                    open.push(*byte);
                    size.depth = size.depth.max(open.len());
                    size.count_in(open.last());
                }
                b',' => size.count_in(open.last()),
                b'}' | b']' => drop(open.pop()),
                _ => {}
            }
        }
        size
    }

    pub fn values(&self) -> usize {
        self.elements + self.members
    }

    fn count_in(&mut self, container: Option<&u8>) {
        if container == Some(&b'[') {
            self.elements += 1;
        } else {
            self.members += 1;
        }
    }
}

fn skip_string(bytes: &mut std::slice::Iter<'_, u8>) {
    while let Some(byte) = bytes.next().filter(|byte| **byte != b'"') {
        if *byte == b'\\' {
            bytes.next();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_stands_in_a_string_does_not_count() {
        let size = JsonSize::of(br#"{"a": [1, [2, 3]], "b": "{[,\",\\", "c": 4}"#);
        assert_eq!(size, JsonSize { elements: 4, members: 3, depth: 3 });
    }

    #[test]
    fn it_stops_past_the_greatest_depth() {
        assert_eq!(JsonSize::of(&[b'['; 100_000]).depth, DEEPEST + 1);
    }
}
