//! Picks one of a repository's GGUF models by its quantization.

use std::collections::BTreeSet;

use super::name::{VARIANT, label};
use crate::gguf::ModelName;

/// Tried in this order when no quantization is named: about four bits a weight first.
const PREFERRED: [&str; 14] = [
    "Q4_K_M",
    "Q4_K_XL",
    "MXFP4",
    "MXFP4_MOE",
    "Q4_K",
    "Q4_K_S",
    "IQ4_XS",
    "IQ4_NL",
    "Q4_0",
    "Q5_K_M",
    "Q5_K_S",
    "Q5_K",
    "Q6_K",
    "Q8_0",
];

/// The GGUF models among a repository's files.
pub struct Models<'a>(BTreeSet<ModelName<'a>>);

impl<'a> Models<'a> {
    pub fn among(files: impl Iterator<Item = &'a str>) -> Self {
        Self(files.filter_map(ModelName::of_model).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The one model that `quant` names, whatever its case, or else the default.
    pub fn choose(&self, quant: Option<&str>) -> Result<ModelName<'a>, String> {
        let found = match quant {
            Some(quant) => self.matching(quant),
            None if self.0.len() == 1 => self.0.iter().copied().collect(),
            None => {
                PREFERRED.iter().map(|quant| self.matching(quant)).find(|found| !found.is_empty()).unwrap_or_default()
            }
        };
        // A repository may offer the same model whole and split.
        if let Some(&first) = found.first().filter(|first| found.iter().all(|model| model.title() == first.title())) {
            return Ok(first);
        }
        let (problem, options): (_, BTreeSet<_>) = match (quant, found.is_empty()) {
            (_, false) => ("several files match", found.into_iter().map(ModelName::title).collect()),
            (Some(_), true) => ("no such quantization", self.0.iter().copied().map(label).collect()),
            (None, true) => ("no quantization is named", self.0.iter().copied().map(label).collect()),
        };
        Err(format!("{problem}; after the colon, name one of {}", Vec::from_iter(options).join(", ")))
    }

    fn matching(&self, quant: &str) -> Vec<ModelName<'a>> {
        let by = |name: fn(ModelName<'a>) -> &'a str, wanted: &str| -> Vec<_> {
            self.0.iter().copied().filter(|&model| name(model).eq_ignore_ascii_case(wanted)).collect()
        };
        let as_file = ModelName::parse(quant).map_or(quant, |file| file.stem);
        let matches = [by(label, quant), by(label, &format!("{VARIANT}{quant}")), by(ModelName::title, as_file)];
        matches.into_iter().find(|found| !found.is_empty()).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILES: [&str; 10] = [
        "README.md",
        "mmproj-F16.gguf",
        "imatrix_x.gguf",
        "mtp-Qwen3-Q8_0.gguf",
        "Qwen3-Q4_K_M.gguf",
        "Qwen3-UD-Q4_K_XL.gguf",
        "Qwen3.i1-IQ4_XS.gguf",
        "qwen3_q8_0.gguf",
        "BF16/model-00001-of-00002.gguf",
        "BF16/model-00002-of-00002.gguf",
    ];

    fn choose(files: &[&str], quant: Option<&str>) -> Result<String, String> {
        Models::among(files.iter().copied()).choose(quant).map(|model| model.file(0))
    }

    #[test]
    fn a_quantization_matches_exactly_in_any_case() {
        let cases = [
            ("q4_k_m", 4),
            ("UD-Q4_K_XL", 5),
            ("Q4_K_XL", 5),
            ("iq4_xs", 6),
            ("Q8_0", 7),
            ("qwen3_q8_0.gguf", 7),
            ("bf16", 8),
        ];
        for (quant, index) in cases {
            assert_eq!(choose(&FILES, Some(quant)).unwrap(), FILES[index]);
        }
        for quant in ["Q4_K", "Q4_XS", "K_M", "F16"] {
            let error = choose(&FILES, Some(quant)).unwrap_err();
            assert!(error.ends_with("one of BF16, IQ4_XS, Q4_K_M, UD-Q4_K_XL, q8_0"), "{error}");
        }
    }

    #[test]
    fn the_default_has_about_four_bits_or_is_the_only_model() {
        assert_eq!(choose(&FILES, None).unwrap(), "Qwen3-Q4_K_M.gguf");
        assert_eq!(choose(&["m-imatrix.gguf", "m-Q2_K-imatrix.gguf"], None).unwrap(), "m-Q2_K-imatrix.gguf");
        assert_eq!(choose(&["mmproj.gguf", "tiny.gguf"], None).unwrap(), "tiny.gguf");
        assert!(choose(&["m-IQ1_S.gguf", "m-F16.gguf"], None).unwrap_err().ends_with("F16, IQ1_S"));
    }

    #[test]
    fn different_models_of_one_quantization_are_told_apart_by_name() {
        let files = ["base-Q4_0.gguf", "chat-Q4_0.gguf", "chat-Q4_0-00001-of-00002.gguf"];
        assert!(choose(&files, Some("Q4_0")).unwrap_err().ends_with("base-Q4_0, chat-Q4_0"));
        assert_eq!(choose(&files, Some("chat-q4_0")).unwrap(), "chat-Q4_0.gguf");
    }
}
