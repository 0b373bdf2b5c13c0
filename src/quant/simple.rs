//! Decoders for plain floats, and for blocks with a single scale.

use fearless_simd::prelude::*;
use fearless_simd::u8x16;

use super::unit::{by_bits, fields, load, looked_up, nibbles, scaled, shifted};
use super::{f16_at, u32_at};

#[inline(always)]
pub fn float32(_: impl Simd, block: &[u8; 4], out: &mut [f32; 1]) {
    out[0] = f32::from_le_bytes(*block);
}

/// Free of branches, so that a row vectorises.
#[inline(always)]
pub fn float16(_: impl Simd, block: &[u8; 2], out: &mut [f32; 1]) {
    const SMALLEST_SUBNORMAL: f32 = 1.0 / (1 << 24) as f32;
    let bits = u32::from(u16::from_le_bytes(*block));
    let magnitude = bits & 0x7fff;
    let rebias = if magnitude >= 0x7c00 { 255 - 31 } else { 127 - 15 };
    let normal = (magnitude << 13) + (rebias << 23);
    let subnormal = (magnitude as f32 * SMALLEST_SUBNORMAL).to_bits();
    out[0] = f32::from_bits(if magnitude < 0x400 { subnormal } else { normal } | (bits & 0x8000) << 16);
}

#[inline(always)]
pub fn bfloat16(_: impl Simd, block: &[u8; 2], out: &mut [f32; 1]) {
    out[0] = f32::from_bits(u32::from(u16::from_le_bytes(*block)) << 16);
}

/// Scale, 32 signed bytes.
#[inline(always)]
pub fn q8_0<S: Simd>(simd: S, block: &[u8; 34], out: &mut [f32; 32]) {
    scaled(load(simd, block, 2), [f16_at(block, 0); 2], out);
}

/// Scale, minimum, 32 fifth bits, nibbles.
#[inline(always)]
pub fn q5_1<S: Simd>(simd: S, block: &[u8; 24], out: &mut [f32; 32]) {
    let low = nibbles(simd, block, 8);
    shifted(by_bits(u32_at(block, 4), low | 16, low), [f16_at(block, 0); 2], [f16_at(block, 2); 2], out);
}

/// Scale, 32 fifth bits, nibbles.
#[inline(always)]
pub fn q5_0<S: Simd>(simd: S, block: &[u8; 22], out: &mut [f32; 32]) {
    let low = nibbles(simd, block, 6);
    scaled(by_bits(u32_at(block, 2), low, low - 16), [f16_at(block, 0); 2], out);
}

/// Scale, minimum, nibbles.
#[inline(always)]
pub fn q4_1<S: Simd>(simd: S, block: &[u8; 20], out: &mut [f32; 32]) {
    shifted(nibbles(simd, block, 4), [f16_at(block, 0); 2], [f16_at(block, 2); 2], out);
}

/// Scale, nibbles.
#[inline(always)]
pub fn q4_0<S: Simd>(simd: S, block: &[u8; 18], out: &mut [f32; 32]) {
    scaled(nibbles(simd, block, 2) - 8, [f16_at(block, 0); 2], out);
}

/// Scale, four consecutive weights to a byte.
#[inline(always)]
pub fn q2_0<S: Simd>(simd: S, block: &[u8; 18], out: &mut [f32; 64]) {
    let bytes = u8x16::from_slice(simd, &block[2..]);
    let (even, odd) = (bytes.combine(bytes), (bytes >> 4).combine(bytes >> 4));
    let nibbles = even.zip_low(odd);
    let (first, last) = (nibbles & 3).interleave(fields(nibbles, 2, 1));
    for (codes, out) in [first, last].into_iter().zip(out.as_chunks_mut().0) {
        scaled(codes - 1, [f16_at(block, 0); 2], out);
    }
}

/// An exponent biased by 127, and nibbles that are E2M1 floats.
#[inline(always)]
pub fn mxfp4<S: Simd>(simd: S, block: &[u8; 17], out: &mut [f32; 32]) {
    // With the values doubled and the scale halved, even the exponent 255 gives a finite scale, as in ggml.
    const DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
    let scale = f64::from_bits((u64::from(block[0]) + 1023 - 128) << 52) as f32;
    scaled(looked_up(nibbles(simd, block, 1), &bytemuck::cast(DOUBLED)), [scale; 2], out);
}

#[cfg(test)]
mod tests {
    use crate::quant::Format;

    #[test]
    fn every_f16_decodes_exactly() {
        for bits in 0..=u16::MAX {
            let (mut got, want) = ([0.0], half::f16::from_bits(bits).to_f32());
            Format::F16.decode(&bits.to_le_bytes(), &mut got);
            assert!(got[0].to_bits() == want.to_bits() || got[0].is_nan() && want.is_nan(), "{bits:#x}");
        }
    }
}
