//! The formats that weights are stored in, and their CPU decoders.

mod codebook;
pub(crate) mod dot;
mod encode;
#[cfg(test)]
pub(crate) mod fixtures;
mod iq;
mod k;
mod random;
mod simple;
mod unit;

use std::fmt;

use fearless_simd::{Level, dispatch};

pub use encode::encode_q8_0;
use random::Scale;

macro_rules! formats {
    ($($name:ident = $id:literal, $weights:literal in $bytes:literal, $decoder:path, $codebook:expr, $scale:expr;)*) => {
        /// How a tensor's weights are stored. The names and layouts are ggml's.
        #[allow(non_camel_case_types, reason = "users know the formats by ggml's spelling")]
        #[derive(Copy, Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Format {
            $(#[doc = concat!("Blocks of ", $weights, " in ", $bytes, " bytes.")] $name,)*
        }

        impl Format {
            /// Every supported format.
            pub const ALL: [Self; [$($id),*].len()] = [$(Self::$name),*];

            /// The type id in a GGUF file.
            pub const fn id(self) -> u32 {
                match self { $(Self::$name => $id,)* }
            }

            /// The name, such as `Q4_K`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$name => stringify!($name),)* }
            }

            /// The weights in one block. A row is a whole number of blocks.
            pub const fn block_weights(self) -> usize {
                match self { $(Self::$name => $weights,)* }
            }

            /// The size of one block.
            pub const fn block_bytes(self) -> usize {
                match self { $(Self::$name => $bytes,)* }
            }

            /// The constant table of an IQ format, one signed byte per value. Empty for other formats.
            pub const fn codebook(self) -> &'static [u8] {
                match self { $(Self::$name => $codebook,)* }
            }

            /// For whole steps.
            fn decode_steps(self, level: Level, bytes: &[u8], out: &mut [f32]) {
                match self {
                    $(Self::$name => dispatch!(level, simd => {
                        let outs = out.as_chunks_mut::<{ Format::$name.step() }>().0;
                        for (block, out) in bytes.as_chunks().0.iter().zip(outs) {
                            $decoder(simd, fetching_ahead(block), out);
                        }
                    }),)*
                }
            }

            /// The products of `input` with rows of whole steps.
            pub(crate) fn multiply(self, rows: [&[u8]; dot::ROWS], input: &[f32]) -> [f32; dot::ROWS] {
                match self {
                    $(Self::$name => dispatch!(Level::new(), simd => {
                        dot::multiply::<_, _, { Format::$name.step() }>(
                            simd,
                            rows,
                            input,
                            #[inline(always)]
                            |block, out| $decoder(simd, fetching_ahead(block), out),
                        )
                    }),)*
                }
            }

            const fn scale(self) -> Scale {
                match self { $(Self::$name => $scale,)* }
            }
        }
    };
}

formats! {
    F32     =  0,   1 in   4, simple::float32,  &[],               Scale::Float32;
    F16     =  1,   1 in   2, simple::float16,  &[],               Scale::Half { at: 0 };
    BF16    = 30,   1 in   2, simple::bfloat16, &[],               Scale::BFloat16;
    Q8_0    =  8,  32 in  34, simple::q8_0,     &[],               Scale::Half { at: 0 };
    Q5_1    =  7,  32 in  24, simple::q5_1,     &[],               Scale::HalfAndMin { at: 0, min: -15.5 };
    Q5_0    =  6,  32 in  22, simple::q5_0,     &[],               Scale::Half { at: 0 };
    Q4_1    =  3,  32 in  20, simple::q4_1,     &[],               Scale::HalfAndMin { at: 0, min: -7.5 };
    Q4_0    =  2,  32 in  18, simple::q4_0,     &[],               Scale::Half { at: 0 };
    Q2_0    = 42,  64 in  18, simple::q2_0,     &[],               Scale::Half { at: 0 };
    MXFP4   = 39,  32 in  17, simple::mxfp4,    &[],               Scale::Exponent;
    Q6_K    = 14, 256 in 210, k::q6_k,          &[],               Scale::Half { at: 208 };
    Q5_K    = 13, 256 in 176, k::q5_k,          &[],               Scale::HalfAndMin { at: 0, min: 15.5 };
    Q4_K    = 12, 256 in 144, k::q4_k,          &[],               Scale::HalfAndMin { at: 0, min: 7.5 };
    Q3_K    = 11, 256 in 110, k::q3_k,          &[],               Scale::Half { at: 108 };
    Q2_K    = 10, 256 in  84, k::q2_k,          &[],               Scale::HalfAndMin { at: 80, min: 1.5 };
    IQ4_NL  = 20,  32 in  18, iq::iq4_nl,       codebook::IQ4,     Scale::Half { at: 0 };
    IQ4_XS  = 23, 256 in 136, iq::iq4_xs,       codebook::IQ4,     Scale::Half { at: 0 };
    IQ3_S   = 21, 256 in 110, iq::iq3_s,        codebook::IQ3_S,   Scale::Half { at: 0 };
    IQ3_XXS = 18, 256 in  98, iq::iq3_xxs,      codebook::IQ3_XXS, Scale::Half { at: 0 };
    IQ2_S   = 22, 256 in  82, iq::iq2_s,        codebook::IQ2_S,   Scale::Half { at: 0 };
    IQ2_XS  = 17, 256 in  74, iq::iq2_xs,       codebook::IQ2_XS,  Scale::Half { at: 0 };
    IQ2_XXS = 16, 256 in  66, iq::iq2_xxs,      codebook::IQ2_XXS, Scale::Half { at: 0 };
    IQ1_M   = 29, 256 in  56, iq::iq1_m,        codebook::IQ1,     Scale::Scattered { at: 48 };
    IQ1_S   = 19, 256 in  50, iq::iq1_s,        codebook::IQ1,     Scale::Half { at: 0 };
}

impl Format {
    /// The format with this GGUF type id.
    ///
    /// # Errors
    /// Names the type, if it is not supported.
    pub fn from_id(id: u32) -> Result<Self, UnsupportedFormat> {
        Self::ALL.into_iter().find(|format| format.id() == id).ok_or(UnsupportedFormat(id))
    }

    /// The size of `weights` weights, rounded up to whole blocks.
    pub const fn bytes(self, weights: usize) -> usize {
        weights.div_ceil(self.block_weights()) * self.block_bytes()
    }

    /// Decodes whole blocks, at any alignment, to the values that ggml gives.
    ///
    /// # Panics
    /// If `bytes` and `out` do not hold the same whole number of blocks.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        self.decode_with(Level::new(), bytes, out);
    }

    fn decode_with(self, level: Level, bytes: &[u8], out: &mut [f32]) {
        assert!(
            out.len().is_multiple_of(self.block_weights()) && bytes.len() == self.bytes(out.len()),
            "not whole blocks"
        );
        self.decode_steps(level, bytes, out);
        // Only plain floats can end within a step.
        let whole = out.len() / self.step() * self.step();
        if let (bytes, out @ [_, ..]) = (&bytes[self.bytes(whole)..], &mut out[whole..]) {
            let (mut padded, mut decoded) = ([0; 4 * 32], [0.0; 32]);
            padded[..bytes.len()].copy_from_slice(bytes);
            self.decode_steps(level, &padded, &mut decoded);
            out.copy_from_slice(&decoded[..out.len()]);
        }
    }

    /// The weights that a decoder takes at a time: a block, or a unit of plain floats.
    const fn step(self) -> usize {
        self.block_weights().next_multiple_of(32)
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A GGUF type id that has no decoder.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("format {} (type {}) is not supported", self.name(), self.0)]
pub struct UnsupportedFormat(u32);

impl UnsupportedFormat {
    fn name(&self) -> &'static str {
        match self.0 {
            4 => "Q4_2",
            5 => "Q4_3",
            9 => "Q8_1",
            15 => "Q8_K",
            24 => "I8",
            25 => "I16",
            26 => "I32",
            27 => "I64",
            28 => "F64",
            31 => "Q4_0_4_4",
            32 => "Q4_0_4_8",
            33 => "Q4_0_8_8",
            34 => "TQ1_0",
            35 => "TQ2_0",
            36 => "IQ4_NL_4_4",
            37 => "IQ4_NL_4_8",
            38 => "IQ4_NL_8_8",
            40 => "NVFP4",
            41 => "Q1_0",
            43 => "F8_E4M3",
            _ => "unknown",
        }
    }
}

/// Asks for the bytes two pages after `block`, which later calls will want. x86 cores fetch ahead only within a page.
#[inline(always)]
fn fetching_ahead<const BYTES: usize>(block: &[u8; BYTES]) -> &[u8; BYTES] {
    #[cfg(target_arch = "x86_64")]
    for line in (0..BYTES).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 has SSE, and a prefetch may name any address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(block.as_ptr().wrapping_add(8192 + line).cast()) };
    }
    block
}

#[inline(always)]
fn u16_at(block: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([block[at], block[at + 1]])
}

#[inline(always)]
fn u32_at(block: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([block[at], block[at + 1], block[at + 2], block[at + 3]])
}

#[inline(always)]
fn f16_at(block: &[u8], at: usize) -> f32 {
    // A tensor's scales lie close together, so this is one load from the nearest cache.
    static HALVES: [f32; 1 << 16] = {
        let (mut all, mut bits) = ([0.0; 1 << 16], 0);
        while bits < all.len() {
            all[bits] = half::f16::from_bits(bits as u16).to_f32_const();
            bits += 1;
        }
        all
    };
    HALVES[usize::from(u16_at(block, at))]
}

/// Field `index` of `byte`, which is cut into fields of `width` bits from the lowest.
#[inline(always)]
fn field(byte: u8, width: usize, index: usize) -> u8 {
    (byte >> (width * index)) & ((1 << width) - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decoders_give_the_bits_that_ggml_gives() {
        for (format, level) in Format::ALL.into_iter().flat_map(|it| [(it, Level::new()), (it, Level::baseline())]) {
            for noise in [false, true] {
                let (bytes, expected) = fixtures::read(format, noise);
                let misaligned = [&[0], &bytes[..]].concat();
                let mut decoded = vec![f32::NAN; expected.len()];
                format.decode_with(level, &misaligned[1..], &mut decoded);
                for (i, (got, want)) in decoded.iter().zip(&expected).enumerate() {
                    assert_eq!(got.to_bits(), want.to_bits(), "{format}, noise {noise}, weight {i}: {got} for {want}");
                }
            }
        }
    }

    #[test]
    fn plain_floats_decode_at_any_length() {
        for format in [Format::F32, Format::F16, Format::BF16] {
            let (bytes, expected) = fixtures::read(format, false);
            for length in [0, 1, 31, 33, 95] {
                let mut decoded = vec![f32::NAN; length];
                format.decode(&bytes[..format.bytes(length)], &mut decoded);
                assert_eq!(decoded, expected[..length], "{format}");
            }
        }
    }

    #[test]
    fn ids_round_trip_and_others_are_named() {
        for format in Format::ALL {
            assert_eq!(Format::from_id(format.id()), Ok(format));
        }
        assert_eq!(Format::from_id(35).unwrap_err().to_string(), "format TQ2_0 (type 35) is not supported");
        assert_eq!(Format::from_id(142).unwrap_err().to_string(), "format unknown (type 142) is not supported");
    }
}
