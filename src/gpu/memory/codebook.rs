//! The IQ formats' codebooks, in the form that their WGSL decoders read.

use crate::quant::Format;

pub struct Table {
    /// The WGSL type of an entry.
    pub element: &'static str,
    pub entries: usize,
    pub bytes: Vec<u8>,
}

pub fn table(format: Format) -> Option<Table> {
    let values = format.codebook();
    let (element, size, bytes): (_, _, Vec<u8>) = match format {
        _ if values.is_empty() => return None,
        Format::IQ4_NL | Format::IQ4_XS => {
            ("f32", 4, values.iter().flat_map(|level| f32::from(level.cast_signed()).to_le_bytes()).collect())
        }
        Format::IQ1_S | Format::IQ1_M => {
            let nibbles =
                |entry: &[u8; 8]| [0, 1, 2, 3].map(|i| entry[i].wrapping_add(1) | entry[i + 4].wrapping_add(1) << 4);
            ("u32", 4, values.as_chunks().0.iter().flat_map(nibbles).collect())
        }
        Format::IQ3_S | Format::IQ3_XXS => ("u32", 4, values.to_vec()),
        _ => ("vec2<u32>", 8, values.to_vec()),
    };
    Some(Table { element, entries: bytes.len() / size, bytes })
}
