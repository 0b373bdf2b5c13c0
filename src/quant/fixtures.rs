//! Blocks beside their known values, for testing decoders.

use std::path::PathBuf;

use half::{bf16, f16};

use super::Format;

/// Blocks, and the values that ggml decodes from them. With `noise` the blocks are random bit patterns.
///
/// They come from the folder named by `MOEBIUS_BLOCKS`, or else from `tests/fixtures/blocks`. Plain floats have no
/// files: they are the Q8_0 values, rounded.
pub fn read(format: Format, noise: bool) -> (Vec<u8>, Vec<f32>) {
    match format {
        Format::F32 => rounded(noise, |value| (value.to_le_bytes(), value)),
        Format::F16 => rounded(noise, |value| (f16::from_f32(value).to_le_bytes(), f16::from_f32(value).to_f32())),
        Format::BF16 => rounded(noise, |value| (bf16::from_f32(value).to_le_bytes(), bf16::from_f32(value).to_f32())),
        _ => {
            let stem = format!("{format}{}", if noise { ".noise" } else { "" });
            let values = file(&format!("{stem}.f32")).as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
            (file(&format!("{stem}.bin")), values)
        }
    }
}

fn rounded<const N: usize>(noise: bool, round: impl Fn(f32) -> ([u8; N], f32)) -> (Vec<u8>, Vec<f32>) {
    let (bytes, values): (Vec<_>, _) = read(Format::Q8_0, noise).1.into_iter().map(round).unzip();
    (bytes.into_flattened(), values)
}

fn file(name: &str) -> Vec<u8> {
    let shipped = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/blocks");
    let path = PathBuf::from(std::env::var_os("MOEBIUS_BLOCKS").unwrap_or(shipped.into())).join(name);
    std::fs::read(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}
