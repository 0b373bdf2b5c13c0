//! Decoders for the IQ formats, whose codes pick entries of a codebook.

use fearless_simd::prelude::*;
use fearless_simd::{u32x8, u64x4};

use super::unit::{Codes, Units, by_bits, for_units, looked_up, nibbles};
use super::{codebook, f16_at, field, u16_at, u32_at};

/// Scale, nibbles.
#[inline(always)]
pub fn iq4_nl<S: Simd>(simd: S, block: &[u8; 18], out: &mut impl Units<S>) {
    out.scaled(0, looked_up(nibbles(simd, block, 2), codebook::IQ4), [f16_at(block, 0); 2]);
}

/// Scale, the top two bits (2 bytes) and low nibbles (4) of a scale per 32 weights, nibbles (128).
#[inline(always)]
pub fn iq4_xs<S: Simd>(simd: S, block: &[u8; 136], out: &mut impl Units<S>) {
    let scale = f16_at(block, 0);
    for_units!(unit => {
        let code = field(block[4 + unit / 2], 4, unit % 2) | field(block[2 + unit / 4], 2, unit % 4) << 4;
        let scale = scale * (f32::from(code) - 32.0);
        out.scaled(unit, looked_up(nibbles(simd, block, 8 + 16 * unit), codebook::IQ4), [scale; 2]);
    });
}

/// Scale, an index per 4 weights (64 bytes), their ninth bits (8), signs (32), a 4-bit scale per 32 weights (4).
#[inline(always)]
pub fn iq3_s<S: Simd>(simd: S, block: &[u8; 110], out: &mut impl Units<S>) {
    let scale = f16_at(block, 0);
    for unit in 0..8 {
        let index = |quad| wide_index(block[2 + 8 * unit + quad], field(block[66 + unit], 1, quad));
        let scale = scale * odd(field(block[106 + unit / 2], 4, unit % 2));
        out.scaled(unit, signed(quads(simd, codebook::IQ3_S, index), u32_at(block, 74 + 4 * unit)), [scale; 2]);
    }
}

/// Scale, an index per 4 weights (64 bytes), a word of signs and scale per 32 weights (32).
#[inline(always)]
pub fn iq3_xxs<S: Simd>(simd: S, block: &[u8; 98], out: &mut impl Units<S>) {
    let scale = f16_at(block, 0) * 0.25;
    for unit in 0..8 {
        let (signs, unit_scale) = signs_and_scale(u32_at(block, 66 + 4 * unit));
        let entries = quads(simd, codebook::IQ3_XXS, |quad| block[2 + 8 * unit + quad].into());
        out.scaled(unit, signed(entries, signs), [scale * unit_scale; 2]);
    }
}

/// Scale, an index per 8 weights (32 bytes), signs (32), the indices' top two bits (8), a 4-bit scale per 16 (8).
#[inline(always)]
pub fn iq2_s<S: Simd>(simd: S, block: &[u8; 82], out: &mut impl Units<S>) {
    let scale = f16_at(block, 0) * 0.125;
    for unit in 0..8 {
        let index = |octet| wide_index(block[2 + 4 * unit + octet], field(block[66 + unit], 2, octet));
        let codes = signed(octets(simd, codebook::IQ2_S, index), u32_at(block, 34 + 4 * unit));
        out.scaled(unit, codes, nibble_scales(scale, block[74 + unit]));
    }
}

/// Scale, a 9-bit index and 7 signs per 8 weights (64 bytes), a 4-bit scale per 16 weights (8).
#[inline(always)]
pub fn iq2_xs<S: Simd>(simd: S, block: &[u8; 74], out: &mut impl Units<S>) {
    let scale = f16_at(block, 0) * 0.125;
    for unit in 0..8 {
        let code = |octet: usize| u16_at(block, 2 + 8 * unit + 2 * octet);
        let entries = octets(simd, codebook::IQ2_XS, |octet| usize::from(code(octet) % 512));
        let signs = with_parity((0..4).fold(0, |signs, octet| signs | u32::from(code(octet) / 512) << (8 * octet)));
        out.scaled(unit, signed(entries, signs), nibble_scales(scale, block[66 + unit]));
    }
}

/// Scale, then per 32 weights: four indices, and a word of signs and scale.
#[inline(always)]
pub fn iq2_xxs<S: Simd>(simd: S, block: &[u8; 66], out: &mut impl Units<S>) {
    let scale = f16_at(block, 0) * 0.125;
    for unit in 0..8 {
        let (signs, unit_scale) = signs_and_scale(u32_at(block, 6 + 8 * unit));
        let entries = octets(simd, codebook::IQ2_XXS, |octet| block[2 + 8 * unit + octet].into());
        out.scaled(unit, signed(entries, signs), [scale * unit_scale; 2]);
    }
}

/// An index per 8 weights (32 bytes), a nibble each of its top three bits and its shift's sign (16), and four
/// 16-bit words: a 3-bit scale per 16 weights, and on top a nibble of the block's scale.
#[inline(always)]
pub fn iq1_m<S: Simd>(simd: S, block: &[u8; 56], out: &mut impl Units<S>) {
    let scale = f16_at(&[block[49] >> 4 | block[51] & 0xf0, block[53] >> 4 | block[55] & 0xf0], 0) * 0.125;
    for unit in 0..8 {
        let top = |octet: usize| field(block[32 + 2 * unit + octet / 2], 4, octet % 2);
        let entries = octets(simd, codebook::IQ1, |octet| wide_index(block[4 * unit + octet], top(octet) & 7));
        let down = (0..4).fold(0, |down, octet| down | (u32::from(top(octet) >> 3) * 0xff) << (8 * octet));
        let scale = |half| scale * odd(three_bits(u16_at(block, 48 + unit / 2 * 2), unit % 2 * 2 + half));
        out.scaled(unit, eighths(entries, down), [scale(0), scale(1)]);
    }
}

/// Scale, an index per 8 weights (32 bytes), and 16 bits per 32 weights: the top three bits of four indices, a
/// 3-bit scale and the shift's sign.
#[inline(always)]
pub fn iq1_s<S: Simd>(simd: S, block: &[u8; 50], out: &mut impl Units<S>) {
    let scale = f16_at(block, 0) * 0.125;
    for unit in 0..8 {
        let word = u16_at(block, 34 + 2 * unit);
        let index = |octet| wide_index(block[2 + 4 * unit + octet], three_bits(word, octet));
        let codes = eighths(octets(simd, codebook::IQ1, index), u32::from(word >> 15) * u32::MAX);
        out.scaled(unit, codes, [scale * odd(three_bits(word, 4)); 2]);
    }
}

/// Four entries of eight values.
#[inline(always)]
fn octets<S: Simd>(simd: S, codebook: &[u8], index: impl Fn(usize) -> usize) -> Codes<S> {
    u64x4::from_fn(simd, |octet| u64::from_ne_bytes(codebook.as_chunks().0[index(octet)])).bitcast()
}

/// Eight entries of four values.
#[inline(always)]
fn quads<S: Simd>(simd: S, codebook: &[u8], index: impl Fn(usize) -> usize) -> Codes<S> {
    u32x8::from_fn(simd, |quad| u32::from_ne_bytes(codebook.as_chunks().0[index(quad)])).bitcast()
}

#[inline(always)]
fn signed<S: Simd>(entries: Codes<S>, signs: u32) -> Codes<S> {
    by_bits(signs, 0 - entries, entries)
}

/// Ternary values in eighths, each shifted by one: down where its bit is set, and else up.
#[inline(always)]
fn eighths<S: Simd>(entries: Codes<S>, down: u32) -> Codes<S> {
    by_bits(down, (entries << 3) - 1, (entries << 3) + 1)
}

/// From a word of four times 7 signs and a 4-bit scale.
#[inline(always)]
fn signs_and_scale(word: u32) -> (u32, f32) {
    let spread = word & 0x7f | word << 1 & 0x7f00 | word << 2 & 0x7f_0000 | word << 3 & 0x7f00_0000;
    (with_parity(spread), odd((word >> 28) as u8))
}

/// Adds to each byte the eighth sign, which makes its number of negative weights even.
#[inline(always)]
fn with_parity(signs: u32) -> u32 {
    let folded = signs ^ signs << 4;
    let folded = folded ^ folded << 2;
    signs | (folded ^ folded << 1) & 0x8080_8080
}

#[inline(always)]
fn nibble_scales(scale: f32, codes: u8) -> [f32; 2] {
    [scale * odd(codes & 15), scale * odd(codes >> 4)]
}

/// Group scales stand for the odd numbers.
#[inline(always)]
fn odd(code: u8) -> f32 {
    f32::from(2 * code + 1)
}

#[inline(always)]
fn three_bits(word: u16, index: usize) -> u8 {
    (word >> (3 * index)) as u8 & 7
}

#[inline(always)]
fn wide_index(low: u8, high: u8) -> usize {
    usize::from(u16::from_le_bytes([low, high]))
}
