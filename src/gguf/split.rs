//! File names: the shards of a split model, and which files are models at all.

use std::collections::BTreeSet;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// The name of a model's file, taken apart: `STEM.gguf` or `STEM-00002-of-00003.gguf`.
#[derive(Copy, Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ModelName<'a> {
    /// What all the model's files have in common.
    pub stem: &'a str,
    /// The number of shards, if the name gives it.
    pub shards: Option<usize>,
    extension: &'a str,
}

impl<'a> ModelName<'a> {
    /// `None` unless the name ends in `.gguf`.
    pub fn parse(name: &'a str) -> Option<Self> {
        let (stem, extension) = name.rsplit_once('.').filter(|(_, end)| end.eq_ignore_ascii_case("gguf"))?;
        let number = |digits: &str| digits.parse().ok().filter(|&number: &usize| digits == format!("{number:05}"));
        let split = || {
            let (rest, count) = stem.rsplit_once("-of-")?;
            let (stem, index) = rest.rsplit_once('-')?;
            let count = number(count).filter(|_| count.len() == 5)?;
            (1..=count).contains(&number(index)?).then_some(Self { stem, shards: Some(count), extension })
        };
        Some(split().unwrap_or(Self { stem, shards: None, extension }))
    }

    /// As `parse`, but also `None` for the GGUF files that come with a model without being one: vision projectors,
    /// importance matrices, draft heads and hidden files.
    pub fn of_model(name: &'a str) -> Option<Self> {
        let model = Self::parse(name)?;
        let title = model.title().to_ascii_lowercase();
        // `X-Q4_K-imatrix.gguf` is a model made with such a matrix.
        let matrix = title.starts_with("imatrix") || title.contains("imatrix") && model.quant().is_none();
        let hidden = title.is_empty() || title.starts_with('.');
        (!(matrix || hidden || title.starts_with("mtp-") || title.contains("mmproj"))).then_some(model)
    }

    /// The stem without its folders.
    pub fn title(self) -> &'a str {
        self.stem.rsplit_once('/').map_or(self.stem, |(_, title)| title)
    }

    /// Where the stem last mentions a quantization, such as `Q4_K_M`.
    pub fn quant(self) -> Option<Range<usize>> {
        let upper = self.stem.to_ascii_uppercase();
        let mut word_starts = upper.rmatch_indices(['-', '.', '/', '_']).map(|(at, _)| at + 1).chain([0]);
        let start = word_starts.find(|&start| begins_with_quant(&upper[start..]))?;
        Some(start..upper[start..].find(['-', '.', '/']).map_or(upper.len(), |length| start + length))
    }

    /// The name of the file with this index, from 0.
    pub fn file(self, index: usize) -> String {
        let Self { stem, extension, .. } = self;
        match self.shards {
            Some(count) => format!("{stem}-{:05}-of-{count:05}.{extension}", index + 1),
            None => format!("{stem}.{extension}"),
        }
    }
}

fn begins_with_quant(text: &str) -> bool {
    let mut rests = ["Q", "IQ", "TQ", "MXFP", "NVFP"].into_iter().filter_map(|family| text.strip_prefix(family));
    rests.any(|rest| rest.starts_with(|next: char| next.is_ascii_digit()))
        || ["F16", "F32", "BF16", "FP16", "FP32"].iter().any(|float| text.starts_with(float))
}

/// A file of the one GGUF model in a folder, or `None` if the folder has no such model.
pub fn model_in(folder: &Path) -> Result<Option<PathBuf>> {
    let files = file_names(folder)?;
    let mut models: Vec<_> = files.iter().filter_map(|file| Some((ModelName::of_model(file)?, &file[..]))).collect();
    models.sort();
    models.dedup_by_key(|(model, _)| *model);
    if models.len() > 1 {
        let names: Vec<_> = models.iter().map(|(_, file)| *file).collect();
        return Err(Error::model(folder, format!("holds several models; name one of {}", names.join(", "))));
    }
    Ok(models.first().map(|(_, file)| folder.join(file)))
}

/// The names in a folder, apart from any that are not Unicode.
pub fn file_names(folder: &Path) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for entry in fs::read_dir(folder).map_err(Error::io(folder))? {
        names.extend(entry.map_err(Error::io(folder))?.file_name().into_string());
    }
    Ok(names)
}
