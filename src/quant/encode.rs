//! The Q8_0 encoder.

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
    for (weights, block) in weights.as_chunks::<WEIGHTS>().0.iter().zip(out.as_chunks_mut::<BYTES>().0) {
        let scale = weights.iter().fold(0.0, |largest, weight| weight.abs().max(largest)) / 127.0;
        let inverse = if scale == 0.0 { 0.0 } else { scale.recip() };
        block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
        for (code, weight) in block[2..].iter_mut().zip(weights) {
            *code = ((weight * inverse).round() as i8).cast_unsigned();
        }
    }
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
    fn zeros_encode_to_zeros() {
        let mut encoded = [1; BYTES];
        encode_q8_0(&[0.0; WEIGHTS], &mut encoded);
        assert_eq!(encoded, [0; BYTES]);
    }
}
