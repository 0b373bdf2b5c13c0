//! The pre-tokenizers, which cut text into the words that merges stay inside.

use tokenizers::pipeline::PreTokenizer;
use tokenizers::pre_tokenizers::{Digits, Sequence, Split, SplitPattern};
use tokenizers::{RegexPattern, RegexSyntax, SplitDelimiterBehavior};

// `tokenizers` knows these by their exact spelling, and runs each in linear time without a regex engine.
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const O200K: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// What a `tokenizer.ggml.pre` name stands for.
pub(super) struct Splitter {
    /// Its name, then those of other models that split alike.
    names: &'static [&'static str],
    pattern: &'static str,
    /// Every digit is cut out before the pattern applies.
    isolates_digits: bool,
    /// Text is put in Unicode normal form C first.
    pub composes: bool,
    /// A word that is a token is taken whole, even if no merges lead to it.
    pub prefers_whole_words: bool,
}

const PLAIN: Splitter =
    Splitter { names: &[], pattern: GPT2, isolates_digits: false, composes: false, prefers_whole_words: false };

const SPLITTERS: &[Splitter] = &[
    Splitter { names: &["gpt-2", "phi-2", "gigachat", "a.x-4.0", "mellum", "exaone4", "trillion"], ..PLAIN },
    Splitter {
        names: &["refact", "starcoder", "smollm", "codeshell", "minerva-7b", "mellum2"],
        isolates_digits: true,
        ..PLAIN
    },
    Splitter {
        names: &["qwen2", "deepseek-r1-qwen", "kormo", "f2llmv2", "domyn-edge", "megrez"],
        pattern: QWEN2,
        composes: true,
        ..PLAIN
    },
    Splitter { names: &["qwen35"], pattern: QWEN35, composes: true, ..PLAIN },
    Splitter { names: &["gpt-4o", "llama4", "kanana2", "talkie"], pattern: O200K, prefers_whole_words: true, ..PLAIN },
];

impl Splitter {
    pub fn named(name: &str) -> Result<&'static Self, String> {
        SPLITTERS.iter().find(|splitter| splitter.names.contains(&name)).ok_or_else(|| {
            let known: Vec<_> = SPLITTERS.iter().map(|splitter| splitter.names[0]).collect();
            format!("the pre-tokenizer `{name}` is not supported (supported: {})", known.join(", "))
        })
    }

    pub fn build(&self) -> tokenizers::Result<PreTokenizer> {
        let pattern = SplitPattern::Regex(RegexPattern::new(self.pattern.into(), RegexSyntax::default()));
        let words = PreTokenizer::Split(Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?);
        Ok(if self.isolates_digits {
            PreTokenizer::Sequence(Sequence::new(vec![PreTokenizer::Digits(Digits::new(true)), words]))
        } else {
            words
        })
    }
}
