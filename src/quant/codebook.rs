//! The constant tables of the IQ formats. They are ggml's: see `codebooks/NOTICE`.

pub const IQ1: &[u8; 2048 * 8] = include_bytes!("codebooks/IQ1.bin");
pub const IQ2_XXS: &[u8; 256 * 8] = include_bytes!("codebooks/IQ2_XXS.bin");
pub const IQ2_XS: &[u8; 512 * 8] = include_bytes!("codebooks/IQ2_XS.bin");
pub const IQ2_S: &[u8; 1024 * 8] = include_bytes!("codebooks/IQ2_S.bin");
pub const IQ3_XXS: &[u8; 256 * 4] = include_bytes!("codebooks/IQ3_XXS.bin");
pub const IQ3_S: &[u8; 512 * 4] = include_bytes!("codebooks/IQ3_S.bin");
pub const IQ4: &[u8; 16] = include_bytes!("codebooks/IQ4.bin");
