//! `moebius info`.

use indicatif::HumanBytes;
use moebius::Error;

use crate::Result;
use crate::setup::{ModelName, Setup};
use crate::terminal::say;

pub fn execute(model: &ModelName, setup: &Setup) -> Result {
    let (device, file) = setup.open(model)?;
    let info = file.info()?;
    let weights: u64 = info.formats.iter().map(|share| share.weights).sum();
    let bytes = info.formats.iter().map(|share| share.bytes).sum();
    say!("file          {}", file.path().display());
    say!("architecture  {}", info.architecture);
    say!("layers        {}", info.layers);
    say!("experts       {} a layer, {} of them a token", info.experts, info.active_experts);
    say!("vocabulary    {} tokens", info.vocabulary);
    say!("context       {} tokens", info.context);
    say!("parameters    {:.3} billion", weights as f64 / 1e9);
    say!("size          {}, {:.2} bits a weight", HumanBytes(bytes), bytes as f64 * 8.0 / weights as f64);
    say!("a token reads {}", HumanBytes(info.bytes_per_token));
    for (index, share) in info.formats.iter().enumerate() {
        let label = if index == 0 { "formats" } else { "" };
        say!("{label:14}{:8}{:>11} in {} tensors", share.format, HumanBytes(share.bytes).to_string(), share.tensors);
    }
    say!("device        {device}");
    if let Some(adapter) = device.adapter() {
        say!("driver        {}{}", adapter.driver, if adapter.software { " (software)" } else { "" });
        say!("subgroup      {} lanes", adapter.subgroup);
        say!("binding limit {}", HumanBytes(adapter.binding_limit));
        say!("features      {}", adapter.features.join(", "));
    }
    match device.plan(&file, &setup.options()) {
        Ok(Some(plan)) => {
            say!("memory        {plan}");
            say!(
                "weights       {} of routed experts, {} of others",
                HumanBytes(plan.experts),
                HumanBytes(plan.weights)
            );
        }
        Ok(None) => say!("memory        the system pages the file in as it is read"),
        Err(Error::OutOfMemory(cause)) => say!("memory        too little: {cause}"),
        Err(error) => return Err(error.into()),
    }
    Ok(())
}
