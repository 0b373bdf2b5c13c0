//! `moebius tune`.

use crate::Result;
use crate::setup::{ModelName, Setup};
use crate::terminal::{note, say, with_progress};

pub fn execute(model: &ModelName, setup: &Setup) -> Result {
    let (device, file) = setup.open(model)?;
    let options = setup.options();
    let winners = with_progress(|progress| device.tune(&file, &options, progress))?;
    let width = winners.iter().map(|winner| winner.site.len()).max().unwrap_or(0);
    say!("{:width$} {:>6} {:>11} {:>11}  tile", "kernel", "tokens", "before, µs", "after, µs");
    for winner in winners {
        let [before, after] = [winner.before, winner.after].map(|time| time.as_secs_f64() * 1e6);
        say!("{:width$} {:>6} {before:>11.1} {after:>11.1}  {}", winner.site, winner.tokens, winner.tile);
    }
    note!("The tiles for {device} are kept in {}.", options.cache.display());
    Ok(())
}
