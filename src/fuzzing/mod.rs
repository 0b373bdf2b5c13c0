//! What the fuzzers in `fuzz/` run, and the tests with seeded noise. Each target takes any bytes, and panics on a
//! fault. It returns whether the input was accepted, so that a test can tell that some get that far.

mod model;
mod state;
mod text;

#[cfg(test)]
pub(crate) use model::resized;
pub use model::{gguf, shapes};
pub use state::saved_chat;
pub use text::{reply, template};

/// Reads choices from the input. When that runs out, they are all the first.
struct Choices<'a>(&'a [u8]);

impl Choices<'_> {
    fn below(&mut self, count: usize) -> usize {
        let mut byte = || usize::from(self.0.split_off_first().copied().unwrap_or(0));
        (0..count.ilog(256) + 1).fold(0, |number, _| number << 8 | byte()) % count
    }

    fn of<'t, T>(&mut self, items: &'t [T]) -> &'t T {
        &items[self.below(items.len())]
    }

    /// Near a power of two or a multiple of 8, where limits and tails lie.
    fn size(&mut self) -> u64 {
        let round = match self.below(4) {
            0 => self.below(10) as u64,
            1 => 8 * self.below(64) as u64,
            2 => 1 << self.below(12),
            _ => 1 << self.below(64),
        };
        round.wrapping_add_signed(*self.of(&[0, 0, 0, 0, 1, -1]))
    }

    /// Spends the rest of the input on changes that start in the first `reach` bytes.
    fn damage(&mut self, bytes: &mut Vec<u8>, reach: usize) {
        while !self.0.is_empty() && !bytes.is_empty() {
            let at = self.below(reach.min(bytes.len()));
            let (removed, added) = match self.below(8) {
                0 => (self.below(16), Vec::new()),
                1 => (0, vec![self.below(255) as u8]),
                2 => (8, self.size().to_le_bytes().into()),
                3 => (4, (self.size() as u32).to_le_bytes().into()),
                _ => (1, vec![self.below(255) as u8 + self.below(2) as u8]),
            };
            bytes.splice(at..bytes.len().min(at + removed), added);
        }
    }
}

#[cfg(test)]
mod tests {
    /// Some inputs must be accepted, or the noise would only ever meet the first check.
    fn survives(target: fn(&[u8]) -> bool, rounds: u64, longest: usize) {
        let accepted = (0..rounds).filter(|&seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut bytes = vec![0; random.usize(1..=longest)];
            random.fill(&mut bytes);
            std::panic::catch_unwind(|| target(&bytes)).unwrap_or_else(|_| panic!("with the input {bytes:?}"))
        });
        assert!(accepted.count() as u64 > rounds / 50);
    }

    #[test]
    fn a_damaged_model_is_refused_or_can_be_planned() {
        survives(super::gguf, 300, 12);
    }

    #[test]
    fn a_model_of_any_sizes_is_refused_or_can_be_planned() {
        survives(super::shapes, 300, 14);
    }

    #[test]
    fn a_damaged_saved_chat_is_refused_or_can_go_on() {
        survives(super::saved_chat, 500, 16);
    }

    #[test]
    fn any_reply_is_split_into_events_that_add_up() {
        survives(super::reply, 3000, 60);
    }

    #[test]
    fn any_template_ends() {
        survives(super::template, 2000, 8);
    }
}
