//! Random weights in any format, for tests, benchmarks and tuning.

use fastrand::Rng;
use half::{bf16, f16};

use super::Format;

const DEVIATION: f32 = 0.02;

/// How a block stores the number that multiplies all its weights. A plain float is nothing but that number.
#[derive(Copy, Clone)]
pub enum Scale {
    Float32,
    BFloat16,
    Half {
        at: usize,
    },
    /// Followed by a second f16, which centres random codes on zero when it is `min` times the first.
    HalfAndMin {
        at: usize,
        min: f32,
    },
    /// An f16 in the top nibbles of four 16-bit words.
    Scattered {
        at: usize,
    },
    /// A power of two in the first byte.
    Exponent,
}

impl Scale {
    fn write(self, scale: f32, block: &mut [u8]) {
        let mut write_half = |at: usize, value| block[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
        match self {
            Self::Half { at } => write_half(at, scale),
            Self::HalfAndMin { at, min } => {
                write_half(at, scale);
                write_half(at + 2, scale * min);
            }
            Self::Float32 => block.copy_from_slice(&scale.to_le_bytes()),
            Self::BFloat16 => block.copy_from_slice(&bf16::from_f32(scale).to_le_bytes()),
            Self::Scattered { at } => {
                let bits = f16::from_f32(scale).to_bits();
                for (nibble, word) in block[at..].chunks_mut(2).enumerate() {
                    word[1] = word[1] & 15 | ((bits >> (4 * nibble)) as u8) << 4;
                }
            }
            Self::Exponent => block[0] = ((scale.abs() * std::f32::consts::SQRT_2).to_bits() >> 23) as u8,
        }
    }
}

impl Format {
    /// Valid blocks for `weights` random weights, which are finite, with mean near 0 and deviation near 0.02.
    pub fn random(self, weights: usize, seed: u64) -> Vec<u8> {
        // Uniform in ±√3, a scale has a mean square of 1, and its sign cancels any bias in the codes.
        let widest = 3f32.sqrt() * DEVIATION / self.unscaled_deviation();
        self.random_blocks(weights, seed, |rng| widest * (2.0 * rng.f32() - 1.0))
    }

    /// The root mean square of random codes at scale 1.
    fn unscaled_deviation(self) -> f32 {
        let mut sample = [0.0; 4096];
        self.decode(&self.random_blocks(sample.len(), 0, |_| 1.0), &mut sample);
        (sample.iter().map(|weight| weight * weight).sum::<f32>() / sample.len() as f32).sqrt()
    }

    fn random_blocks(self, weights: usize, seed: u64, scale: impl Fn(&mut Rng) -> f32) -> Vec<u8> {
        let mut rng = Rng::with_seed(seed);
        let mut bytes = vec![0; self.bytes(weights)];
        rng.fill(&mut bytes);
        let layout = self.scale();
        for block in bytes.chunks_exact_mut(self.block_bytes()) {
            layout.write(scale(&mut rng), block);
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_weights_are_centred_with_the_stated_deviation() {
        for format in Format::ALL {
            let mut weights = vec![0.0; 1 << 16];
            format.decode(&format.random(weights.len(), 7), &mut weights);
            let mean = weights.iter().sum::<f32>() / weights.len() as f32;
            let deviation = (weights.iter().map(|weight| weight * weight).sum::<f32>() / weights.len() as f32).sqrt();
            assert!(mean.abs() < 0.001 && (0.017..0.023).contains(&deviation), "{format}: {mean} ± {deviation}");
        }
    }

    #[test]
    fn the_seed_decides_the_weights() {
        assert_eq!(Format::Q4_K.random(512, 1), Format::Q4_K.random(512, 1));
        assert_ne!(Format::Q4_K.random(512, 1), Format::Q4_K.random(512, 2));
    }
}
