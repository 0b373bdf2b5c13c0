//! Decoders for the IQ formats, whose codes pick entries of a codebook.

use super::{codebook, f16_at, field, fill, groups, nibbles, u16_at, u32_at};

/// For each byte, its bits as factors: -1 where set. Looking them up is faster than testing each bit.
static SIGNS: [[f32; 8]; 256] = {
    let mut signs = [[1.0; 8]; 256];
    let mut bit = 0;
    while bit < 256 * 8 {
        if (bit / 8) & (1 << (bit % 8)) != 0 {
            signs[bit / 8][bit % 8] = -1.0;
        }
        bit += 1;
    }
    signs
};

/// Scale, nibbles.
pub fn iq4_nl(block: &[u8; 18], out: &mut [f32; 32]) {
    four_bit_levels(&block[2..], f16_at(block, 0), out);
}

/// Scale, the top two bits (2 bytes) and low nibbles (4) of a scale per 32 weights, nibbles (128).
pub fn iq4_xs(block: &[u8; 136], out: &mut [f32; 256]) {
    let scale = f16_at(block, 0);
    for (group, out) in groups::<32>(out) {
        let group_scale = field(block[4 + group / 2], 4, group % 2) | field(block[2 + group / 4], 2, group % 4) << 4;
        four_bit_levels(&block[8 + 16 * group..][..16], scale * (f32::from(group_scale) - 32.0), out);
    }
}

#[inline(always)]
fn four_bit_levels(codes: &[u8], scale: f32, out: &mut [f32; 32]) {
    let levels = codebook::IQ4.map(|level| f32::from(level.cast_signed()));
    nibbles(codes, out, |code, _| scale * levels[usize::from(code)]);
}

/// Scale, an index per 4 weights (64 bytes), their ninth bits (8), signs (32), a 4-bit scale per 32 weights (4).
pub fn iq3_s(block: &[u8; 110], out: &mut [f32; 256]) {
    let scale = f16_at(block, 0);
    for (group, out) in groups::<32>(out) {
        let scale = scale * odd(field(block[106 + group / 2], 4, group % 2));
        for (quad, out) in groups::<4>(out) {
            let index = wide_index(block[2 + 8 * group + quad], field(block[66 + group], 1, quad));
            signed_entry(codebook::IQ3_S, index, field(block[74 + 4 * group + quad / 2], 4, quad % 2), scale, out);
        }
    }
}

/// Scale, an index per 4 weights (64 bytes), a word of signs and scale per 32 weights (32).
pub fn iq3_xxs(block: &[u8; 98], out: &mut [f32; 256]) {
    let scale = f16_at(block, 0) * 0.25;
    for (octet, out) in groups::<8>(out) {
        let (signs, group_scale) = signs_and_scale(u32_at(block, 66 + octet / 4 * 4), octet % 4);
        for (half, out) in groups::<4>(out) {
            let index = usize::from(block[2 + 2 * octet + half]);
            signed_entry(codebook::IQ3_XXS, index, field(signs, 4, half), scale * group_scale, out);
        }
    }
}

/// Scale, an index per 8 weights (32 bytes), signs (32), the indices' top two bits (8), a 4-bit scale per 16 (8).
pub fn iq2_s(block: &[u8; 82], out: &mut [f32; 256]) {
    let scale = f16_at(block, 0) * 0.125;
    for (octet, out) in groups::<8>(out) {
        let index = wide_index(block[2 + octet], field(block[66 + octet / 4], 2, octet % 4));
        let scale = scale * odd(field(block[74 + octet / 4], 4, octet / 2 % 2));
        signed_entry(codebook::IQ2_S, index, block[34 + octet], scale, out);
    }
}

/// Scale, a 9-bit index and 7 signs per 8 weights (64 bytes), a 4-bit scale per 16 weights (8).
pub fn iq2_xs(block: &[u8; 74], out: &mut [f32; 256]) {
    let scale = f16_at(block, 0) * 0.125;
    for (octet, out) in groups::<8>(out) {
        let code = u16_at(block, 2 + 2 * octet);
        let scale = scale * odd(field(block[66 + octet / 4], 4, octet / 2 % 2));
        signed_entry(codebook::IQ2_XS, usize::from(code % 512), with_parity((code / 512) as u8), scale, out);
    }
}

/// Scale, then per 32 weights: four indices, and a word of signs and scale.
pub fn iq2_xxs(block: &[u8; 66], out: &mut [f32; 256]) {
    let scale = f16_at(block, 0) * 0.125;
    for (octet, out) in groups::<8>(out) {
        let group = &block[2 + octet / 4 * 8..][..8];
        let (signs, group_scale) = signs_and_scale(u32_at(group, 4), octet % 4);
        signed_entry(codebook::IQ2_XXS, usize::from(group[octet % 4]), signs, scale * group_scale, out);
    }
}

/// An index per 8 weights (32 bytes), a nibble each of its top three bits and its shift's sign (16), and four
/// 16-bit words: a 3-bit scale per 16 weights, and on top a nibble of the block's scale.
pub fn iq1_m(block: &[u8; 56], out: &mut [f32; 256]) {
    let scale = f16_at(&[block[49] >> 4 | block[51] & 0xf0, block[53] >> 4 | block[55] & 0xf0], 0);
    for (octet, out) in groups::<8>(out) {
        let top = field(block[32 + octet / 2], 4, octet % 2);
        let scale = scale * odd(three_bits(u16_at(block, 48 + octet / 8 * 2), octet / 2 % 4));
        ternary_entry(wide_index(block[octet], top & 7), top >= 8, scale, out);
    }
}

/// Scale, an index per 8 weights (32 bytes), and 16 bits per 32 weights: the top three bits of four indices, a
/// 3-bit scale and the shift's sign.
pub fn iq1_s(block: &[u8; 50], out: &mut [f32; 256]) {
    let scale = f16_at(block, 0);
    for (octet, out) in groups::<8>(out) {
        let word = u16_at(block, 34 + octet / 4 * 2);
        let index = wide_index(block[2 + octet], three_bits(word, octet % 4));
        ternary_entry(index, word >= 0x8000, scale * odd(three_bits(word, 4)), out);
    }
}

#[inline(always)]
fn signed_entry<const N: usize>(codebook: &[u8], index: usize, signs: u8, scale: f32, out: &mut [f32; N]) {
    let entry = codebook.as_chunks::<N>().0[index];
    let signs = &SIGNS[usize::from(signs)];
    fill(out, |i| scale * f32::from(entry[i]) * signs[i]);
}

#[inline(always)]
fn ternary_entry(index: usize, shift_down: bool, scale: f32, out: &mut [f32; 8]) {
    let entry = codebook::IQ1.as_chunks::<8>().0[index];
    let shift = 0.125 - 0.25 * f32::from(shift_down);
    fill(out, |i| scale * (f32::from(entry[i].cast_signed()) + shift));
}

/// From a word of four times 7 signs and a 4-bit scale: one octet's signs, and the scale.
#[inline(always)]
fn signs_and_scale(word: u32, octet: usize) -> (u8, f32) {
    (with_parity((word >> (7 * octet)) as u8 & 127), odd((word >> 28) as u8))
}

/// Adds the eighth sign, which makes the number of negative weights even.
#[inline(always)]
fn with_parity(signs: u8) -> u8 {
    signs | (signs.count_ones() as u8 & 1) << 7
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
