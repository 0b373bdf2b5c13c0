//! What a model's name refers to.

use std::path::Path;
use std::{fmt, fs};

use super::DEFAULT_MODEL;
use crate::gguf::ModelName;
use crate::{Error, Result};

/// Marks a publisher's variant of a quantization. Users may leave it out.
pub const VARIANT: &str = "UD-";

#[derive(Debug, PartialEq)]
pub enum Name<'a> {
    File(&'a Path),
    Folder(&'a Path),
    Hub(HubName<'a>),
}

/// `owner/repo[:QUANT]`. Each part is safe as a file name and in a URL.
#[derive(Copy, Clone, Debug, PartialEq)]
pub struct HubName<'a> {
    pub owner: &'a str,
    pub repo: &'a str,
    pub quant: Option<&'a str>,
}

impl<'a> Name<'a> {
    /// Whatever exists on disk is a path, and so is whatever plainly was meant as one.
    pub fn parse(name: Option<&'a str>) -> Result<Self> {
        let path = Path::new(name.unwrap_or(DEFAULT_MODEL));
        match (fs::metadata(path), HubName::parse(name.unwrap_or(DEFAULT_MODEL))) {
            (_, Some(hub)) if name.is_none() => Ok(Self::Hub(hub)),
            (Ok(found), _) if found.is_dir() => Ok(Self::Folder(path)),
            (Ok(_), _) if path.extension().is_some_and(|extension| extension == "safetensors") => {
                Ok(Self::Folder(path.parent().filter(|folder| folder.is_dir()).unwrap_or(Path::new("."))))
            }
            (Ok(_), _) => Ok(Self::File(path)),
            (Err(_), Some(hub)) if !hub.looks_like_a_path() => Ok(Self::Hub(hub)),
            (Err(_), _) if name == Some("") => Err(Error::Input("the model's name is empty".into())),
            (Err(error), _) => Err(Error::io(path)(error)),
        }
    }
}

impl<'a> HubName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (id, quant) = name.split_once(':').map_or((name, None), |(id, quant)| (id, Some(quant)));
        let (owner, repo) = id.split_once('/')?;
        let valid = |part: &str| {
            part.starts_with(|first| first != '.')
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        [owner, repo].into_iter().chain(quant).all(valid).then_some(Self { owner, repo, quant })
    }

    fn looks_like_a_path(self) -> bool {
        let is_file = [".gguf", ".safetensors"].iter().any(|end| self.repo.to_ascii_lowercase().ends_with(end));
        self.quant.is_none() && (is_file || Path::new(self.owner).is_dir())
    }

    pub fn error(self, cause: impl ToString) -> Error {
        Error::Download { name: self.to_string(), cause: cause.to_string() }
    }
}

impl fmt::Display for HubName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.repo)?;
        self.quant.map_or(Ok(()), |quant| write!(f, ":{quant}"))
    }
}

/// What a user writes after the colon: the quantization with any variant's prefix, or else the title.
pub fn label(model: ModelName<'_>) -> &str {
    let Some(quant) = model.quant() else { return model.title() };
    let before = model.stem[..quant.start].to_ascii_uppercase();
    &model.stem[before.strip_suffix(VARIANT).map_or(quant.start, str::len)..quant.end]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistyped_path_is_a_missing_file() {
        // Tests run in the crate's folder, where `src` exists.
        for name in ["absent.gguf", "models/absent.GGUF", "./a", "../a-b-c", "/a-b-c/d", "a/b/c", "~/a", "src/absent"] {
            let error = Name::parse(Some(name)).unwrap_err();
            let missing = matches!(&error, Error::Io { source, .. } if source.kind() == std::io::ErrorKind::NotFound);
            assert!(missing && error.to_string().starts_with(name), "{error}");
        }
    }

    #[test]
    fn other_names_go_to_the_hub() {
        let hub = |owner, repo, quant| Name::Hub(HubName { owner, repo, quant });
        assert_eq!(Name::parse(Some("a/b-3.1-GGUF")).unwrap(), hub("a", "b-3.1-GGUF", None));
        assert_eq!(Name::parse(Some("src/b:Q4_K")).unwrap(), hub("src", "b", Some("Q4_K")));
        assert_eq!(Name::parse(None).unwrap(), hub("ibm-granite", "granite-3.1-1b-a400m-instruct", None));
        assert_eq!(Name::parse(Some("src/lib.rs")).unwrap(), Name::File(Path::new("src/lib.rs")));
    }
}
