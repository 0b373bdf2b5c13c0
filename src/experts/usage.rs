//! How likely each expert is to be chosen next, judged by its past, and the file that keeps this between runs.

use std::io::{self, Write};
use std::path::Path;

use super::Layer;

/// What a token's choices weigh in the recent mean.
const RECENT_RATE: f32 = 0.15;
/// The lasting mean spans about this many tokens.
const LASTING_TOKENS: f32 = 2048.0;
/// A prompt's chunk or a saved profile counts as at most this many tokens, so that a reply can soon overrule it.
const BORROWED_TOKENS: f32 = 64.0;
/// What is kept of the blend's evidence from one layer to the next.
const EVIDENCE_KEPT: f32 = 0.9998;
const MAGIC: &[u8] = b"moebius expert usage 1\n";

/// An expert's score blends a recent and a lasting mean of how often tokens chose it. The blend is the least-squares
/// fit to the choices so far, since models differ in how much a token's experts say about the next one's.
pub struct Usage {
    rows: Vec<Row>,
    /// The sums of that fit: of products, and of squares.
    evidence: [f32; 2],
    recent_weight: f32,
}

struct Row {
    recent: Vec<f32>,
    lasting: Vec<f32>,
    /// That `lasting` is the mean of.
    tokens: f32,
}

impl Usage {
    pub fn new(layers: &[Layer]) -> Self {
        let row =
            |layer: &Layer| Row { recent: vec![0.0; layer.experts], lasting: vec![0.0; layer.experts], tokens: 0.0 };
        Self { rows: layers.iter().map(row).collect(), evidence: [0.5, 1.0], recent_weight: 0.5 }
    }

    pub fn score(&self, layer: usize, expert: usize) -> f32 {
        let Row { recent, lasting, .. } = &self.rows[layer];
        lasting[expert] + self.recent_weight * (recent[expert] - lasting[expert])
    }

    /// Notes how many of a window's or a chunk's `tokens` chose each of a layer's experts.
    pub fn note(&mut self, layer: usize, counts: &[u32], tokens: usize) {
        let (row, each) = (&mut self.rows[layer], (tokens as f32).recip());
        let weight = BORROWED_TOKENS.min(tokens as f32);
        row.tokens = LASTING_TOKENS.min(row.tokens + weight);
        let (recent_rate, lasting_rate) = (1.0 - (1.0 - RECENT_RATE).powf(weight), weight / row.tokens);
        let [mut products, mut squares] = self.evidence.map(|sum| sum * EVIDENCE_KEPT);
        for ((recent, lasting), &count) in row.recent.iter_mut().zip(&mut row.lasting).zip(counts) {
            // Never quite 0, since a mean that decays to a subnormal number is slow to work with.
            let (share, lead) = (count as f32 * each + 1e-12, *recent - *lasting);
            products += (share - *lasting) * lead;
            squares += lead * lead;
            *recent += recent_rate * (share - *recent);
            *lasting += lasting_rate * (share - *lasting);
        }
        self.evidence = [products, squares];
        self.recent_weight = (products / squares.max(1e-6)).clamp(0.0, 1.0);
    }

    /// Starts from a saved profile, if the file is one and suits these layers.
    pub fn load(&mut self, path: &Path) -> io::Result<()> {
        let bytes = std::fs::read(path)?;
        let experts: usize = self.rows.iter().map(|row| row.lasting.len()).sum();
        let (words, rest) = bytes.strip_prefix(MAGIC).unwrap_or_default().as_chunks();
        let mut shares = words.iter().map(|&word| f32::from_le_bytes(word));
        if words.len() != experts || !rest.is_empty() || !shares.clone().all(|share| (0.0..2.0).contains(&share)) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "it is not a profile of this model"));
        }
        for row in &mut self.rows {
            row.lasting = shares.by_ref().take(row.lasting.len()).collect();
            (row.recent, row.tokens) = (row.lasting.clone(), 4.0 * BORROWED_TOKENS);
        }
        Ok(())
    }

    pub fn save(&self, path: &Path) -> io::Result<()> {
        let folder = path.parent().unwrap_or(Path::new(""));
        std::fs::create_dir_all(folder)?;
        let shares = self.rows.iter().flat_map(|row| &row.lasting).flat_map(|share| share.to_le_bytes());
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&Vec::from_iter(MAGIC.iter().copied().chain(shares)))?;
        file.persist(path).map(drop).map_err(|failure| failure.error)
    }
}
