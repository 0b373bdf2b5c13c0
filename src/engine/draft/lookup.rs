//! Guesses that the text goes on as it did the last time that it ended in the same tokens.

use std::collections::HashMap;

/// The lengths of the endings that are looked up, the longest first.
const ENDINGS: [usize; 2] = [5, 2];

#[derive(Default)]
pub struct Lookup {
    /// By an ending's hash, the position after its latest occurrence.
    latest: HashMap<u64, u32>,
    indexed: usize,
}

impl Lookup {
    /// Up to `most` tokens to follow `ids`, which extend those of the call before, and whether the match is long.
    pub fn guess(&mut self, ids: &[u32], most: usize) -> Option<(Vec<u32>, bool)> {
        for end in std::mem::replace(&mut self.indexed, ids.len())..ids.len() {
            self.latest.extend(ENDINGS.iter().filter_map(|&length| Some((hash(&ids[..end], length)?, end as u32))));
        }
        let found = |&length| Some((*self.latest.get(&hash(ids, length)?)? as usize, length));
        let (start, length) = ENDINGS.iter().find_map(found)?;
        // A match near the end is a repeating pattern.
        Some((ids[start..].iter().copied().cycle().take(most).collect(), length == ENDINGS[0]))
    }
}

/// A collision only costs a wrong guess.
fn hash(ids: &[u32], length: usize) -> Option<u64> {
    let ending = ids.get(ids.len().checked_sub(length)?..)?;
    Some(
        ending
            .iter()
            .fold(1, |hash: u64, &id| (hash ^ u64::from(id)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)),
    )
}
