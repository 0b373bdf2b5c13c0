//! `moebius pull`, `list` and `rm`.

use std::path::Path;

use clap::Args;
use indicatif::HumanBytes;
use moebius::shelf::{self, Place};
use moebius::{Device, Error, LoadOptions, ModelFile};
use sysinfo::System;

use crate::Result;
use crate::setup::{ModelName, Setup};
use crate::terminal::{note, say};

/// The share of RAM that weights may take. Wiring more has crashed whole Macs.
const USABLE_RAM: f64 = 0.6;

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
    let room = room(&setup.device()?);
    say!("{:14}{:>10}  {:13}model", "from", "size", "here");
    for (program, model) in models {
        let (verdict, cause) = match (model.file.as_deref().map(|file| check(file, &options)), room) {
            (None, _) => ("unfinished", String::new()),
            (Some(Err(Error::Model { cause, .. })), _) => ("unusable", format!(" ({cause})")),
            (Some(Err(error)), _) => ("unusable", format!(" ({error})")),
            (_, Some(room)) if model.bytes <= room => ("fits", String::new()),
            (_, Some(_)) => ("too large", String::new()),
            (_, None) => ("supported", String::new()),
        };
        say!("{program:14}{:>10}  {verdict:13}{}{cause}", HumanBytes(model.bytes).to_string(), model.name);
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

fn check(file: &Path, options: &LoadOptions) -> moebius::Result<()> {
    ModelFile::open(Some(&file.to_string_lossy()), options, &mut |_| {})?.info().map(drop)
}

/// The bytes of weights that the device can hold, unless it has memory of its own, whose size wgpu does not tell.
fn room(device: &Device) -> Option<u64> {
    device.adapter().is_none_or(|adapter| adapter.software || adapter.name.starts_with("Apple")).then(|| {
        let mut system = System::new();
        system.refresh_memory();
        (system.total_memory() as f64 * USABLE_RAM) as u64
    })
}
