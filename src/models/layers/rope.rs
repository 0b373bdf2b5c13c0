//! Rotary position embedding, plain or stretched for a longer context.

use std::f64::consts::TAU;

use super::Reader;
use crate::Result;
use crate::graph::{Pairing, Rope};

pub fn read(file: &Reader, head_size: usize, pairing: Pairing) -> Result<Rope> {
    const DIMENSIONS: &str = "rope.dimension_count";
    const SECTIONS: &str = "rope.dimension_sections";
    const SCALING: &str = "rope.scaling.type";
    // Text has the same position on the first three axes, so their sections make no difference.
    if file.optional::<Vec<usize>>(SECTIONS)?.is_some_and(|sections| sections.iter().skip(3).any(|&size| size > 0)) {
        return Err(file.key_error(SECTIONS, "has a fourth section, which is not supported"));
    }
    let dimensions = file.bounded(DIMENSIONS, file.size_or(DIMENSIONS, head_size)?, head_size)?;
    let number = |key: &str, default| Ok(file.factor(key)?.map_or(default, f64::from));
    let base = number("rope.freq_base", 10_000.0)?;
    let mut frequencies: Vec<_> = (0..dimensions / 2).map(|i| base.powf(-2.0 * i as f64 / dimensions as f64)).collect();
    if let Some(divisors) = file.optional_vector("rope_freqs.weight", dimensions / 2)? {
        frequencies.iter_mut().zip(&*divisors).for_each(|(frequency, &divisor)| *frequency /= f64::from(divisor));
    }

    let stretch = number("rope.scaling.factor", 1.0)?;
    let mut magnitude = number("rope.scaling.attn_factor", 1.0)?;
    match file.optional(SCALING)?.unwrap_or("linear") {
        "none" => {}
        "linear" => frequencies.iter_mut().for_each(|frequency| *frequency /= stretch),
        "yarn" => {
            let context = number("rope.scaling.original_context_length", number("context_length", 1.0)?)?;
            // The pair that turns this often over the original context.
            let pair_with = |turns: f64| dimensions as f64 * (context / (TAU * turns)).ln() / (2.0 * base.ln());
            let mut low = pair_with(number("rope.scaling.yarn_beta_fast", 32.0)?);
            let mut high = pair_with(number("rope.scaling.yarn_beta_slow", 1.0)?);
            if file.optional("rope.scaling.yarn_truncate")?.unwrap_or(true) {
                (low, high) = (low.floor(), high.ceil());
            }
            (low, high) = (low.max(0.0), high.min(dimensions as f64 - 1.0));
            for (pair, frequency) in frequencies.iter_mut().enumerate() {
                let stretched = ((pair as f64 - low) / (high - low).max(0.001)).clamp(0.0, 1.0);
                *frequency *= 1.0 - stretched + stretched / stretch;
            }
            magnitude *= number("rope.scaling.yarn_attn_factor", 1.0 + 0.1 * stretch.max(1.0).ln())?;
        }
        other => return Err(file.key_error(SCALING, format!("is {other:?}; only none, linear and yarn are supported"))),
    }
    Ok(Rope { dimensions, pairing, frequencies, magnitude })
}
