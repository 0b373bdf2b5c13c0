//! What the decoders share. Each works out 32 small integers at a time, a byte for each, and scales those.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i8x16, mask8x32, u8x16, u8x32};

/// A byte for each of 32 consecutive weights.
pub type Codes<S> = u8x32<S>;

/// Takes the units of a block, in order.
pub trait Units<S: Simd> {
    /// The weights of both halves of a unit.
    fn take(&mut self, unit: usize, halves: [f32x16<S>; 2]);

    /// Signed `codes`, times the scale of their half.
    #[inline(always)]
    fn scaled(&mut self, unit: usize, codes: Codes<S>, scales: [f32; 2]) {
        let (first, last) = codes.split();
        self.take(unit, [floats(first) * scales[0], floats(last) * scales[1]]);
    }

    /// As [`scaled`](Self::scaled), plus the offset of their half. The products are exact, so fusing changes no bit.
    #[inline(always)]
    fn shifted(&mut self, unit: usize, codes: Codes<S>, scales: [f32; 2], offsets: [f32; 2]) {
        let (first, last) = codes.split();
        self.take(unit, [floats(first).mul_add(scales[0], offsets[0]), floats(last).mul_add(scales[1], offsets[1])]);
    }
}

impl<S: Simd, const WEIGHTS: usize> Units<S> for [f32; WEIGHTS] {
    #[inline(always)]
    fn take(&mut self, unit: usize, [first, last]: [f32x16<S>; 2]) {
        first.store_slice(&mut self[32 * unit..][..16]);
        last.store_slice(&mut self[32 * unit + 16..][..16]);
    }
}

/// Of signed codes.
#[inline(always)]
pub fn floats<S: Simd>(codes: u8x16<S>) -> f32x16<S> {
    let (first, last) = codes.bitcast::<i8x16<S>>().widen();
    let (first, last) = first.combine(last).widen();
    first.combine(last).to_float()
}

#[inline(always)]
pub fn load<S: Simd>(simd: S, bytes: &[u8], at: usize) -> Codes<S> {
    u8x32::from_slice(simd, &bytes[at..at + 32])
}

/// Field `index` of each byte, which is cut into fields of `width` bits from the lowest.
#[inline(always)]
pub fn fields<S: Simd>(bytes: Codes<S>, width: usize, index: usize) -> Codes<S> {
    (bytes >> (width * index) as u32) & ((1 << width) - 1)
}

/// From 16 bytes: first the low nibbles, then the high ones.
#[inline(always)]
pub fn nibbles<S: Simd>(simd: S, bytes: &[u8], at: usize) -> Codes<S> {
    let bytes = u8x16::from_slice(simd, &bytes[at..at + 16]);
    bytes.combine(bytes >> 4) & 15
}

/// Replaces each nibble by its entry of `table`.
#[inline(always)]
pub fn looked_up<S: Simd>(nibbles: Codes<S>, table: &[u8; 16]) -> Codes<S> {
    u8x32::block_splat(u8x16::from_slice(nibbles.simd, table)).swizzle_dyn_within_blocks(nibbles)
}

/// Takes from `set` where a weight's bit is set, and elsewhere from `clear`.
#[inline(always)]
pub fn by_bits<S: Simd>(bits: u32, set: Codes<S>, clear: Codes<S>) -> Codes<S> {
    mask8x32::from_bitmask(set.simd, bits.into()).select(set, clear)
}

/// Runs the body for each of a block's eight units. Written out, its shifts and offsets are constants.
macro_rules! for_units {
    ($unit:ident => $body:block) => {
        for_units!($unit, $body, 0 1 2 3 4 5 6 7)
    };
    ($unit:ident, $body:block, $($index:literal)*) => {
        $({
            let $unit: usize = $index;
            $body
        })*
    };
}
pub(super) use for_units;
