//! Decoders for the K formats: 256 weights in groups of 16 or 32, each with a small scale of its own.

use fearless_simd::prelude::*;
use fearless_simd::{f32x8, u8x16, u32x4};

use super::unit::{Codes, Units, fields, floats, for_units, load};
use super::{f16_at, u32_at};

/// Low nibbles (128 bytes), top two bits (64), a signed scale per 16 weights (16), scale.
#[inline(always)]
pub fn q6_k<S: Simd>(simd: S, block: &[u8; 210], out: &mut impl Units<S>) {
    let scales = half_scales(f16_at(block, 208), u8x16::from_slice(simd, &block[192..208]));
    for_units!(unit => {
        let low = fields(load(simd, block, unit / 4 * 64 + unit % 2 * 32), 4, unit / 2 % 2);
        out.scaled(unit, (low | bit_pairs(simd, &block[128..], unit) << 4) - 32, scales[unit]);
    });
}

/// The header of Q4_K, fifth bits (32 bytes), nibbles (128).
#[inline(always)]
pub fn q5_k<S: Simd>(simd: S, block: &[u8; 176], out: &mut impl Units<S>) {
    let [scales, offsets] = six_bit_scales(simd, block);
    for_units!(unit => {
        let low = fields(load(simd, block, 48 + unit / 2 * 32), 4, unit % 2);
        out.shifted(unit, low | fields(load(simd, block, 16), 1, unit) << 4, [scales[unit]; 2], [offsets[unit]; 2]);
    });
}

/// Scale, scale of the minimums, a 6-bit scale and minimum per 32 weights (12 bytes), nibbles (128).
#[inline(always)]
pub fn q4_k<S: Simd>(simd: S, block: &[u8; 144], out: &mut impl Units<S>) {
    let [scales, offsets] = six_bit_scales(simd, block);
    for_units!(unit => {
        let codes = fields(load(simd, block, 16 + unit / 2 * 32), 4, unit % 2);
        out.shifted(unit, codes, [scales[unit]; 2], [offsets[unit]; 2]);
    });
}

/// Each unit's scale, and its minimum negated.
#[inline(always)]
fn six_bit_scales<S: Simd>(simd: S, block: &[u8]) -> [[f32; 8]; 2] {
    // The last four units keep their top two bits above the six of the first four. Each word holds four of them.
    let (scales, mins, lows) = (u32_at(block, 4), u32_at(block, 8), u32_at(block, 12));
    let six_bits = |first: u32, low: u32| [first & 0x3f3f_3f3f, low & 0x0f0f_0f0f | first >> 2 & 0x3030_3030];
    let ([a, b], [c, d]) = (six_bits(scales, lows), six_bits(mins, lows >> 4));
    let factors = f32x8::splat(simd, f16_at(block, 0)).combine(f32x8::splat(simd, -f16_at(block, 2)));
    bytemuck::cast((floats(u32x4::load_array(simd, [a, b, c, d]).bitcast()) * factors).to_array())
}

/// Third bits (32 bytes), low two bits (64), a 6-bit scale per 16 weights (12), scale.
#[inline(always)]
pub fn q3_k<S: Simd>(simd: S, block: &[u8; 110], out: &mut impl Units<S>) {
    let six_bits = |word: usize| {
        let low = u32_at(block, 96 + word % 2 * 4) >> (word / 2 * 4) & 0x0f0f_0f0f;
        low | (u32_at(block, 104) >> (2 * word) & 0x0303_0303) << 4
    };
    let scales = half_scales(f16_at(block, 108), u32x4::from_fn(simd, six_bits).bitcast::<u8x16<S>>() - 32);
    for_units!(unit => {
        let third = fields(load(simd, block, 0), 1, unit);
        out.scaled(unit, (bit_pairs(simd, &block[32..], unit) | third << 2) - 4, scales[unit]);
    });
}

/// A 4-bit scale and minimum per 16 weights (16 bytes), two-bit codes (64), scale, scale of the minimums.
#[inline(always)]
pub fn q2_k<S: Simd>(simd: S, block: &[u8; 84], out: &mut impl Units<S>) {
    let codes = u8x16::from_slice(simd, &block[..16]);
    let (scales, offsets) = (half_scales(f16_at(block, 80), codes & 15), half_scales(-f16_at(block, 82), codes >> 4));
    for_units!(unit => {
        out.shifted(unit, bit_pairs(simd, &block[16..], unit), scales[unit], offsets[unit]);
    });
}

/// A unit's share of 64 bytes of two-bit fields.
#[inline(always)]
fn bit_pairs<S: Simd>(simd: S, bytes: &[u8], unit: usize) -> Codes<S> {
    fields(load(simd, bytes, unit / 4 * 32), 2, unit % 4)
}

/// `scale` times each signed code, for the halves of each unit.
#[inline(always)]
fn half_scales<S: Simd>(scale: f32, codes: u8x16<S>) -> [[f32; 2]; 8] {
    bytemuck::cast((floats(codes) * scale).to_array())
}
