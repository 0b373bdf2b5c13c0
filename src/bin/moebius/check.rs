//! `moebius check`.

use std::time::Duration;

use clap::Args;
use moebius::Device;

use crate::Result;
use crate::setup::Setup;
use crate::terminal::{say, with_progress};

#[derive(Args)]
pub struct Check {
    /// Start no trial after so many seconds
    #[arg(long, value_name = "S", default_value_t = 45)]
    seconds: u64,
}

impl Check {
    pub fn execute(self, setup: &Setup) -> Result {
        let time = Duration::from_secs(self.seconds);
        let report = with_progress(|progress| Device::check(&setup.device, &setup.options(), time, progress))?;
        say!("{report}");
        if report.passed() { Ok(()) } else { Err("some kernels failed on this adapter".into()) }
    }
}
