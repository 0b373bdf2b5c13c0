//! Ends a stream of text at the first of some strings.

/// Passes text on, holding back what may be the start of a stop string.
pub(crate) struct Stops {
    strings: Vec<String>,
    held: String,
    /// The string that ended the text.
    pub found: Option<String>,
}

impl Stops {
    /// None of the strings may be empty.
    pub fn new(strings: Vec<String>) -> Self {
        Self { strings, held: String::new(), found: None }
    }

    /// The text that is now known to come before any stop string.
    pub fn push(&mut self, text: &str) -> String {
        if self.found.is_some() {
            return String::new();
        }
        self.held.push_str(text);
        let matches = self.strings.iter().filter_map(|stop| Some((self.held.find(stop)?, stop)));
        // The first to be complete wins, so that the borders of tokens do not matter.
        if let Some((start, stop)) = matches.min_by_key(|(start, stop)| (start + stop.len(), *start)) {
            self.found = Some(stop.clone());
            self.held.truncate(start);
            return self.finish();
        }
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        let doubt = starts.find(|&start| self.strings.iter().any(|stop| stop.starts_with(&self.held[start..])));
        self.held.drain(..doubt.unwrap_or(self.held.len())).collect()
    }

    /// What was held back.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
