//! `moebius pull`, `list` and `rm`.

use std::path::Path;

use clap::Args;
use indicatif::HumanBytes;
use moebius::shelf::{self, Place};
use moebius::{Device, Error, LoadOptions, MemoryPlan, ModelFile};

use crate::Result;
use crate::setup::{ModelName, Setup};
use crate::terminal::{note, say};

#[derive(Args)]
pub struct Remove {
    /// Names as `moebius list` shows them
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
}

pub fn pull(model: &ModelName, setup: &Setup) -> Result {
    say!("{}", setup.file(model)?.path().display());
    Ok(())
}

pub fn list(setup: &Setup) -> Result {
    let options = setup.options();
    let own = shelf::list(&options.cache).into_iter().map(|model| ("moebius", model));
    let of_place = |place: Place| place.models().into_iter().map(move |model| (place.program, model));
    let models: Vec<_> = own.chain(Place::usual().into_iter().flat_map(of_place)).collect();
    if models.is_empty() {
        note!("There are no models yet; `moebius pull` fetches one.");
        return Ok(());
    }
    let device = setup.device()?;
    say!("{:14}{:>10}  {:17}model", "from", "size", "here");
    for (program, model) in models {
        let (verdict, cause) = match model.file.as_deref().map(|file| verdict(file, &device, &options)) {
            None => ("unfinished".into(), String::new()),
            Some(Ok(verdict)) => (verdict, String::new()),
            Some(Err(Error::OutOfMemory(cause))) => ("too large".into(), format!(" ({cause})")),
            Some(Err(Error::Model { cause, .. })) => ("unusable".into(), format!(" ({cause})")),
            Some(Err(error)) => ("unusable".into(), format!(" ({error})")),
        };
        say!("{program:14}{:>10}  {verdict:17}{}{cause}", HumanBytes(model.bytes).to_string(), model.name);
    }
    Ok(())
}

impl Remove {
    pub fn execute(self, setup: &Setup) -> Result {
        for name in self.models {
            let removed = shelf::remove(&name, &setup.options().cache)?;
            say!("Removed {} ({})", removed.name, HumanBytes(removed.bytes));
        }
        Ok(())
    }
}

/// How the model would run on this device.
fn verdict(file: &Path, device: &Device, options: &LoadOptions) -> moebius::Result<String> {
    let file = ModelFile::open(Some(&file.to_string_lossy()), options, &mut |_| {})?;
    Ok(match device.plan(&file, options)? {
        Some(MemoryPlan { expert_cache: Some(cache), experts, .. }) => format!("streamed, {} %", 100 * cache / experts),
        Some(_) => "resident".into(),
        None => "on the CPU".into(),
    })
}
