//! The IQ formats' codebooks, in the form that their WGSL decoders read.

use std::collections::HashMap;
use std::sync::LazyLock;

use crate::quant::Format;

pub struct Table {
    /// The WGSL type of an entry.
    pub element: &'static str,
    pub entries: usize,
    pub entry_bytes: usize,
    /// Whether the entries follow once more in a word each, for prompts, whose look-ups are bound by the cache.
    pub compact: bool,
    pub bytes: Vec<u8>,
}

/// Planning asks for these at every launch, so they are laid out once.
pub fn table(format: Format) -> Option<&'static Table> {
    static TABLES: LazyLock<HashMap<Format, Table>> =
        LazyLock::new(|| Format::ALL.into_iter().filter_map(|format| Some((format, lay_out(format)?))).collect());
    TABLES.get(&format)
}

fn lay_out(format: Format) -> Option<Table> {
    let values = format.codebook();
    let (element, entry_bytes, mut bytes): (_, _, Vec<u8>) = match format {
        _ if values.is_empty() => return None,
        Format::IQ4_NL | Format::IQ4_XS => {
            ("f32", 4, values.iter().flat_map(|level| f32::from(level.cast_signed()).to_le_bytes()).collect())
        }
        Format::IQ1_S | Format::IQ1_M => {
            let nibbles =
                |entry: &[u8; 8]| [0, 1, 2, 3].map(|i| entry[i].wrapping_add(1) | entry[i + 4].wrapping_add(1) << 4);
            ("u32", 4, values.as_chunks().0.iter().flat_map(nibbles).collect())
        }
        // For `signed_quad` and `signed_octet` in `wgsl/quant/fields.wgsl`.
        Format::IQ3_S | Format::IQ3_XXS => {
            let halving = u8::from(format == Format::IQ3_XXS);
            let entry = |entry: &[u8; 4]| word(entry.map(|magnitude| magnitude >> halving), 5, 10);
            ("u32", 4, values.as_chunks().0.iter().flat_map(entry).collect())
        }
        _ => {
            let entry = |&[a, b, c, d, e, f, g, h]: &[u8; 8]| [word([a, b, e, f], 3, 9), word([c, d, g, h], 3, 9)];
            ("vec2<u32>", 8, values.as_chunks().0.iter().flat_map(entry).flatten().collect())
        }
    };
    let (entries, compact) = (bytes.len() / entry_bytes, entry_bytes == 8);
    if compact {
        // For `unfold_octet`, which restores the bits that all entries have.
        let fold = |words: &[u8; 8]| {
            let [first, second] = bytemuck::cast::<_, [u32; 2]>(*words).map(|word| word & !0x1040_1040);
            (first | second.rotate_left(8)).to_le_bytes()
        };
        let folded: Vec<_> = bytes.as_chunks().0.iter().flat_map(fold).collect();
        bytes.extend(folded);
    }
    Some(Table { element, entries, entry_bytes, compact, bytes })
}

/// Two magnitudes in each half of a word, at bits `low` and `high` of it.
fn word(magnitudes: [u8; 4], low: u32, high: u32) -> [u8; 4] {
    let [a, b, c, d] = magnitudes.map(u32::from);
    ((a | c << 16) << low | (b | d << 16) << high).to_le_bytes()
}
