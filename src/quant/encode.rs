//! The Q8_0 encoder.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16, i32x16};
use half::f16;

use super::Format;

const WEIGHTS: usize = Format::Q8_0.block_weights();
const BYTES: usize = Format::Q8_0.block_bytes();

/// Encodes weights as Q8_0, to the bytes that ggml writes.
///
/// # Panics
/// If `weights` and `out` do not hold the same whole number of blocks.
pub fn encode_q8_0(weights: &[f32], out: &mut [u8]) {
    assert!(
        weights.len().is_multiple_of(WEIGHTS) && out.len() == Format::Q8_0.bytes(weights.len()),
        "not whole blocks"
    );
    dispatch!(Level::new(), simd => {
        for (weights, block) in weights.as_chunks::<WEIGHTS>().0.iter().zip(out.as_chunks_mut::<BYTES>().0) {
            let (first, last) = (f32x16::from_slice(simd, &weights[..16]), f32x16::from_slice(simd, &weights[16..]));
            let scale = first.abs().max(last.abs()).reduce_max() / 127.0;
            // The inverse of a subnormal scale can be infinite. Such a scale is 0 as an f16.
            let inverse = if scale.recip().is_finite() { scale.recip() } else { 0.0 };
            block[..2].copy_from_slice(&f16::from_f32_const(scale).to_le_bytes());
            let first: i32x16<_> = (first * inverse).round().to_int();
            let (first, last) = first.narrow((last * inverse).round().to_int()).split();
            block[2..].copy_from_slice(bytemuck::cast_slice(first.narrow(last).as_slice()));
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quant::fixtures;

    #[test]
    fn encoding_decoded_blocks_gives_them_back() {
        let (bytes, weights) = fixtures::read(Format::Q8_0, false);
        let mut encoded = vec![0; bytes.len()];
        encode_q8_0(&weights, &mut encoded);
        assert_eq!(encoded, bytes);
    }

    #[test]
    fn halves_round_away_from_zero() {
        let (mut weights, mut encoded) = ([0.0; WEIGHTS], [0; BYTES]);
        weights[14..20].copy_from_slice(&[0.5, -0.5, 2.5, 0.499_999_97, -126.5, 127.0]);
        encode_q8_0(&weights, &mut encoded);
        assert_eq!(bytemuck::cast_slice::<_, i8>(&encoded[16..22]), [1, -1, 3, 0, -127, 127]);
    }

    #[test]
    fn zeros_encode_to_zeros() {
        let mut encoded = [1; BYTES];
        encode_q8_0(&[0.0; WEIGHTS], &mut encoded);
        assert_eq!(encoded, [0; BYTES]);
    }
}
