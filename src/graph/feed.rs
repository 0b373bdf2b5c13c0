//! The values that the host computes for either executor.

use std::time::{Duration, Instant};

use super::{Feed, Ngram, Pairing, Rope, Source};
use crate::Result;

/// A read that takes longer did not come from the page cache.
const CACHED_READ: Duration = Duration::from_micros(15);

impl Feed {
    /// Computes the values of some tokens, one after another in `out`. A [`Source::Caller`] leaves that as it is.
    ///
    /// A token is its position and some ids. Those end with its own, and hold as many of its predecessors as the
    /// sequence has or an n-gram needs. Only [`Source::Ngram`] reads them.
    pub fn fill(&self, tokens: &[(usize, &[u32])], out: &mut [f32]) -> Result<()> {
        match &self.source {
            Source::Caller => {}
            Source::Angles { rope, block } => {
                let rows = tokens.iter().zip(out.chunks_mut(self.out.width));
                rows.for_each(|((position, _), out)| rope.fill(position / block * block, out));
            }
            Source::Ngram(ngram) => ngram.read(&Vec::from_iter(tokens.iter().flat_map(|it| ngram.rows(it.1))), out)?,
        }
        Ok(())
    }
}

impl Pairing {
    /// The two components of pair number `pair`, when `dimensions` of them rotate.
    pub fn components(self, pair: usize, dimensions: usize) -> [usize; 2] {
        match self {
            Self::Adjacent => [2 * pair, 2 * pair + 1],
            Self::Halves => [pair, pair + dimensions / 2],
        }
    }
}

impl Rope {
    fn fill(&self, position: usize, out: &mut [f32]) {
        let (cosines, sines) = out.split_at_mut(self.dimensions);
        for (pair, frequency) in self.frequencies.iter().enumerate() {
            let (sin, cos) = (position as f64 * frequency).sin_cos();
            let [sin, cos] = [sin, cos].map(|part| (part * self.magnitude) as f32);
            let [first, second] = self.pairing.components(pair, self.dimensions);
            [cosines[first], cosines[second], sines[first], sines[second]] = [cos, cos, -sin, sin];
        }
    }
}

impl Ngram {
    fn read(&self, rows: &[usize], out: &mut [f32]) -> Result<()> {
        let table = &self.table;
        let (mut bytes, mut has_asked) = (vec![0; table.row_bytes()], false);
        for (index, out) in out.chunks_mut(table.columns()).enumerate() {
            let start = Instant::now();
            table.tensor.read(table.row_range(rows[index]).start, &mut bytes)?;
            // Asking for the rest lets a disk fetch them together, but takes as long as reading cached ones.
            if !has_asked && start.elapsed() > CACHED_READ {
                rows[index + 1..].iter().for_each(|&row| table.tensor.prefetch(table.row_range(row)));
                has_asked = true;
            }
            table.tensor.format.decode(&bytes, out);
        }
        out.iter_mut().for_each(|number| *number *= self.scale);
        Ok(())
    }

    /// Each head's row. Nothing before an end token counts, unless that token is the last of `ids`.
    fn rows(&self, ids: &[u32]) -> Vec<usize> {
        let latest = ids.iter().rev().enumerate().take_while(|&(age, &id)| age == 0 || id != self.end_token);
        let padded = latest.map(|(_, &id)| id).chain(std::iter::repeat(self.end_token));
        let hashes = padded.zip(&self.multipliers).scan(0, |hash, (id, &multiplier)| {
            *hash ^= u64::from(id).wrapping_mul(multiplier);
            Some(*hash)
        });
        let heads_per_length = self.heads.chunks(self.heads.len() / (self.multipliers.len() - 1));
        (hashes.skip(1).zip(heads_per_length))
            .flat_map(|(hash, heads)| heads.iter().map(move |(first, count)| (first + hash % count) as usize))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gguf::Tensor;
    use crate::graph::{Matrix, Value};
    use crate::quant::Format;

    fn filled<const N: usize>(source: Source, position: usize, ids: &[u32]) -> [f32; N] {
        let mut out = [f32::NAN; N];
        Feed { source, out: Value { id: 0, width: N } }.fill(&[(position, ids)], &mut out).unwrap();
        out
    }

    #[test]
    fn angles_follow_the_pairing_and_the_block() {
        let angles = |pairing, block| Source::Angles {
            rope: Rope { dimensions: 4, pairing, frequencies: vec![0.25, 0.0], magnitude: 2.0 },
            block,
        };
        let (cos, sin) = (2.0 * 1f64.cos() as f32, 2.0 * 1f64.sin() as f32);
        assert_eq!(filled(angles(Pairing::Adjacent, 1), 4, &[]), [cos, cos, 2.0, 2.0, -sin, sin, 0.0, 0.0]);
        assert_eq!(filled(angles(Pairing::Halves, 4), 7, &[]), [cos, 2.0, cos, 2.0, -sin, 0.0, sin, 0.0]);
    }

    #[test]
    fn ngrams_stop_at_the_end_token() {
        let numbers: Vec<f32> = (0..2000).map(|row| row as f32).collect();
        let tensor = Tensor::from_bytes("table", [1, 2000], Format::F32, bytemuck::cast_slice(&numbers).to_vec());
        let ngram = Ngram {
            table: Matrix::whole(tensor),
            scale: -1.0,
            multipliers: vec![1, 0x10, 0x100],
            heads: vec![(1900, 100), (0, 1900)],
            end_token: 7,
        };
        // With these multipliers, a hash's hexadecimal digits are the ids.
        let cases: [(&[u32], [u16; 2]); 5] = [
            (&[9, 1, 2, 3], [0x23, 0x123]),
            (&[3], [0x73, 0x773]),
            (&[1, 7, 3], [0x73, 0x773]),
            (&[7, 2, 3], [0x23, 0x723]),
            (&[1, 2, 7], [0x27, 0x127]),
        ];
        for (ids, [pair, triple]) in cases {
            let expected = [1900 + pair % 100, triple % 1900].map(|row| -f32::from(row));
            assert_eq!(filled(Source::Ngram(ngram.clone()), ids.len() - 1, ids), expected, "{ids:?}");
        }
    }
}
