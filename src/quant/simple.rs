//! Decoders for plain floats, and for blocks with a single scale.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16, u8x16, u8x64, u16x32, u32x16};

use super::unit::{Units, by_bits, fields, load, looked_up, nibbles};
use super::{f16_at, u32_at};

#[inline(always)]
pub fn float32<S: Simd>(simd: S, bytes: &[u8; 128], out: &mut impl Units<S>) {
    let (first, last) = (u8x64::from_slice(simd, &bytes[..64]), u8x64::from_slice(simd, &bytes[64..]));
    out.take(0, [first.bitcast(), last.bitcast()]);
}

#[inline(always)]
pub fn float16<S: Simd>(simd: S, bytes: &[u8; 64], out: &mut impl Units<S>) {
    let (first, last) = sixteen_bits(simd, bytes);
    out.take(0, [from_halves(first), from_halves(last)]);
}

#[inline(always)]
pub fn bfloat16<S: Simd>(simd: S, bytes: &[u8; 64], out: &mut impl Units<S>) {
    let (first, last) = sixteen_bits(simd, bytes);
    out.take(0, [(first << 16).bitcast(), (last << 16).bitcast()]);
}

#[inline(always)]
fn sixteen_bits<S: Simd>(simd: S, bytes: &[u8; 64]) -> (u32x16<S>, u32x16<S>) {
    u8x64::from_slice(simd, bytes).bitcast::<u16x32<S>>().widen()
}

#[inline(always)]
fn from_halves<S: Simd>(bits: u32x16<S>) -> f32x16<S> {
    const SMALLEST_SUBNORMAL: f32 = 1.0 / (1 << 24) as f32;
    let magnitude = bits & 0x7fff;
    let moved = magnitude << 13;
    let normal = magnitude.simd_ge(0x7c00).select(moved + ((255 - 31) << 23), moved + ((127 - 15) << 23));
    let subnormal = magnitude.bitcast::<i32x16<S>>().to_float::<f32x16<S>>() * SMALLEST_SUBNORMAL;
    (magnitude.simd_lt(0x400).select(subnormal.bitcast(), normal) | (bits & 0x8000) << 16).bitcast()
}

/// Scale, 32 signed bytes.
#[inline(always)]
pub fn q8_0<S: Simd>(simd: S, block: &[u8; 34], out: &mut impl Units<S>) {
    out.scaled(0, load(simd, block, 2), [f16_at(block, 0); 2]);
}

/// Scale, minimum, 32 fifth bits, nibbles.
#[inline(always)]
pub fn q5_1<S: Simd>(simd: S, block: &[u8; 24], out: &mut impl Units<S>) {
    let low = nibbles(simd, block, 8);
    out.shifted(0, by_bits(u32_at(block, 4), low | 16, low), [f16_at(block, 0); 2], [f16_at(block, 2); 2]);
}

/// Scale, 32 fifth bits, nibbles.
#[inline(always)]
pub fn q5_0<S: Simd>(simd: S, block: &[u8; 22], out: &mut impl Units<S>) {
    let low = nibbles(simd, block, 6);
    out.scaled(0, by_bits(u32_at(block, 2), low, low - 16), [f16_at(block, 0); 2]);
}

/// Scale, minimum, nibbles.
#[inline(always)]
pub fn q4_1<S: Simd>(simd: S, block: &[u8; 20], out: &mut impl Units<S>) {
    out.shifted(0, nibbles(simd, block, 4), [f16_at(block, 0); 2], [f16_at(block, 2); 2]);
}

/// Scale, nibbles.
#[inline(always)]
pub fn q4_0<S: Simd>(simd: S, block: &[u8; 18], out: &mut impl Units<S>) {
    out.scaled(0, nibbles(simd, block, 2) - 8, [f16_at(block, 0); 2]);
}

/// Scale, four consecutive weights to a byte.
#[inline(always)]
pub fn q2_0<S: Simd>(simd: S, block: &[u8; 18], out: &mut impl Units<S>) {
    let bytes = u8x16::from_slice(simd, &block[2..]);
    let (even, odd) = (bytes.combine(bytes), (bytes >> 4).combine(bytes >> 4));
    let nibbles = even.zip_low(odd);
    let (first, last) = (nibbles & 3).interleave(fields(nibbles, 2, 1));
    for (unit, codes) in [first, last].into_iter().enumerate() {
        out.scaled(unit, codes - 1, [f16_at(block, 0); 2]);
    }
}

/// An exponent biased by 127, and nibbles that are E2M1 floats.
#[inline(always)]
pub fn mxfp4<S: Simd>(simd: S, block: &[u8; 17], out: &mut impl Units<S>) {
    // With the values doubled and the scale halved, even the exponent 255 gives a finite scale, as in ggml.
    const DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
    let scale = f64::from_bits((u64::from(block[0]) + 1023 - 128) << 52) as f32;
    out.scaled(0, looked_up(nibbles(simd, block, 1), &bytemuck::cast(DOUBLED)), [scale; 2]);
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
