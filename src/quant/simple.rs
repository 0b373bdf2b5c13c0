//! Decoders for plain floats, and for blocks with a single scale.

use super::{f16_at, field, fill, groups, nibbles, u32_at};

pub fn float32(block: &[u8; 4], out: &mut [f32; 1]) {
    out[0] = f32::from_le_bytes(*block);
}

/// Free of branches, so that a row vectorises.
pub fn float16(block: &[u8; 2], out: &mut [f32; 1]) {
    const SMALLEST_SUBNORMAL: f32 = 1.0 / (1 << 24) as f32;
    let bits = u32::from(u16::from_le_bytes(*block));
    let magnitude = bits & 0x7fff;
    let rebias = if magnitude >= 0x7c00 { 255 - 31 } else { 127 - 15 };
    let normal = (magnitude << 13) + (rebias << 23);
    let subnormal = (magnitude as f32 * SMALLEST_SUBNORMAL).to_bits();
    out[0] = f32::from_bits(if magnitude < 0x400 { subnormal } else { normal } | (bits & 0x8000) << 16);
}

pub fn bfloat16(block: &[u8; 2], out: &mut [f32; 1]) {
    out[0] = f32::from_bits(u32::from(u16::from_le_bytes(*block)) << 16);
}

/// Scale, 32 signed bytes.
pub fn q8_0(block: &[u8; 34], out: &mut [f32; 32]) {
    let scale = f16_at(block, 0);
    fill(out, |i| scale * f32::from(block[2 + i].cast_signed()));
}

/// Scale, minimum, 32 fifth bits, nibbles.
pub fn q5_1(block: &[u8; 24], out: &mut [f32; 32]) {
    let (scale, min, fifth) = (f16_at(block, 0), f16_at(block, 2), u32_at(block, 4));
    nibbles(&block[8..], out, |low, i| scale * five_bits(low, fifth, i) + min);
}

/// Scale, 32 fifth bits, nibbles.
pub fn q5_0(block: &[u8; 22], out: &mut [f32; 32]) {
    let (scale, fifth) = (f16_at(block, 0), u32_at(block, 2));
    nibbles(&block[6..], out, |low, i| scale * (five_bits(low, fifth, i) - 16.0));
}

#[inline(always)]
fn five_bits(low: u8, fifth: u32, index: usize) -> f32 {
    f32::from(low) + if fifth & (1 << index) == 0 { 0.0 } else { 16.0 }
}

/// Scale, minimum, nibbles.
pub fn q4_1(block: &[u8; 20], out: &mut [f32; 32]) {
    let (scale, min) = (f16_at(block, 0), f16_at(block, 2));
    nibbles(&block[4..], out, |code, _| scale * f32::from(code) + min);
}

/// Scale, nibbles.
pub fn q4_0(block: &[u8; 18], out: &mut [f32; 32]) {
    let scale = f16_at(block, 0);
    nibbles(&block[2..], out, |code, _| scale * (f32::from(code) - 8.0));
}

/// Scale, four consecutive weights to a byte.
pub fn q2_0(block: &[u8; 18], out: &mut [f32; 64]) {
    let scale = f16_at(block, 0);
    for (byte, out) in groups::<4>(out) {
        fill(out, |i| scale * (f32::from(field(block[2 + byte], 2, i)) - 1.0));
    }
}

/// An exponent biased by 127, and nibbles that are E2M1 floats.
pub fn mxfp4(block: &[u8; 17], out: &mut [f32; 32]) {
    // With the values doubled and the scale halved, even the exponent 255 gives a finite scale, as in ggml.
    const DOUBLED: [f32; 16] = [0., 1., 2., 3., 4., 6., 8., 12., 0., -1., -2., -3., -4., -6., -8., -12.];
    let scale = f64::from_bits((u64::from(block[0]) + 1023 - 128) << 52) as f32;
    nibbles(&block[1..], out, |code, _| scale * DOUBLED[usize::from(code)]);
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
