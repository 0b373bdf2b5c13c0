//! Decoders for the K formats: 256 weights in groups of 16 or 32, each with a small scale of its own.

use super::{f16_at, field, fill, groups};

/// Low nibbles (128 bytes), top two bits (64), a signed scale per 16 weights (16), scale.
pub fn q6_k(block: &[u8; 210], out: &mut [f32; 256]) {
    let scale = f16_at(block, 208);
    for (group, out) in groups::<16>(out) {
        let scale = scale * f32::from(block[192 + group].cast_signed());
        let low = &block[group / 8 * 64 + group % 4 * 16..][..16];
        let (top, pair) = bit_pairs(&block[128..192], group);
        fill(out, |i| scale * (f32::from(field(low[i], 4, group / 4 % 2) | field(top[i], 2, pair) << 4) - 32.0));
    }
}

/// The header of Q4_K, fifth bits (32 bytes), nibbles (128).
pub fn q5_k(block: &[u8; 176], out: &mut [f32; 256]) {
    nibble_groups(block, out, |group, i| field(block[16 + i], 1, group) << 4);
}

/// Scale, scale of the minimums, a 6-bit scale and minimum per 32 weights (12 bytes), nibbles (128).
pub fn q4_k(block: &[u8; 144], out: &mut [f32; 256]) {
    nibble_groups(block, out, |_, _| 0);
}

#[inline(always)]
fn nibble_groups(block: &[u8], out: &mut [f32; 256], fifth_bit: impl Fn(usize, usize) -> u8) {
    let (scale, min_scale) = (f16_at(block, 0), f16_at(block, 2));
    for (group, out) in groups::<32>(out) {
        // The last four groups keep their top two bits above the six of the first four.
        let [group_scale, group_min] = [0, 1].map(|which| {
            let shared = block[4 + 4 * which + group % 4];
            f32::from(if group < 4 { shared & 63 } else { field(block[8 + group], 4, which) | (shared >> 6) << 4 })
        });
        let (scale, min) = (scale * group_scale, min_scale * group_min);
        let low = &block[block.len() - 128 + group / 2 * 32..][..32];
        fill(out, |i| scale * f32::from(field(low[i], 4, group % 2) | fifth_bit(group, i)) - min);
    }
}

/// Third bits (32 bytes), low two bits (64), a 6-bit scale per 16 weights (12), scale.
pub fn q3_k(block: &[u8; 110], out: &mut [f32; 256]) {
    let scale = f16_at(block, 108);
    for (group, out) in groups::<16>(out) {
        let group_scale = field(block[96 + group % 8], 4, group / 8) | field(block[104 + group % 4], 2, group / 4) << 4;
        let scale = scale * (f32::from(group_scale) - 32.0);
        let third = &block[group % 2 * 16..][..16];
        let (low, pair) = bit_pairs(&block[32..96], group);
        fill(out, |i| scale * (f32::from(field(low[i], 2, pair) | field(third[i], 1, group / 2) << 2) - 4.0));
    }
}

/// A 4-bit scale and minimum per 16 weights (16 bytes), two-bit codes (64), scale, scale of the minimums.
pub fn q2_k(block: &[u8; 84], out: &mut [f32; 256]) {
    let (scale, min_scale) = (f16_at(block, 80), f16_at(block, 82));
    for (group, out) in groups::<16>(out) {
        let (scale, min) = (scale * f32::from(block[group] & 15), min_scale * f32::from(block[group] >> 4));
        let (codes, pair) = bit_pairs(&block[16..80], group);
        fill(out, |i| scale * f32::from(field(codes[i], 2, pair)) - min);
    }
}

/// Where a group of 16 weights lies in 64 bytes of two-bit fields: its bytes, and its field in each.
#[inline(always)]
fn bit_pairs(bytes: &[u8], group: usize) -> (&[u8], usize) {
    (&bytes[group / 8 * 32 + group % 2 * 16..][..16], group / 2 % 4)
}
