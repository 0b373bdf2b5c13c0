//! Prints the adapter that `--device gpu` takes, and fails if there is none.

use moebius::{Device, DeviceChoice, LoadOptions};

fn main() -> moebius::Result<()> {
    println!("{}", Device::open(&DeviceChoice::Gpu, &LoadOptions::default())?);
    Ok(())
}
