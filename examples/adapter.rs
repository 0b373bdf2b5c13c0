//! Prints the adapter that `--device gpu` takes, and fails if there is none.

use moebius::{Device, DeviceChoice};

fn main() -> moebius::Result<()> {
    println!("{}", Device::open(&DeviceChoice::Gpu)?);
    Ok(())
}
