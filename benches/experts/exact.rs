use std::sync::Arc;
use std::time::Duration;

use moebius::executor::{Executor, Window};
use moebius::experts::{Disturbance, Streaming};
use moebius::gpu::{Gpu, GpuExecutor, random_window};

use super::{Model, Result};

#[derive(clap::Args)]
pub struct Arguments {
    /// The tokens in each window; above 8 it is a chunk.
    #[arg(long, value_delimiter = ',', default_value = "1,1,1,1,200,1,1,1,1,8,8,1,1")]
    windows: Vec<usize>,
}

pub fn run(gpu: &Gpu, model: &Model, cached: &[u64], arguments: &Arguments) -> Result<()> {
    let script = random_window(&model.graph, arguments.windows.iter().sum(), 1);
    let bits = |executor: &mut GpuExecutor| -> Result<Vec<u32>> {
        let (mut bits, mut tokens) = (Vec::new(), script.tokens.iter().copied());
        for &size in &arguments.windows {
            let window = Window { tokens: tokens.by_ref().take(size).collect(), ..script.clone() };
            bits.extend(executor.run(window)?.values.into_iter().map(f32::to_bits));
        }
        Ok(bits)
    };
    let expected = bits(&mut model.load(gpu, None)?)?;
    let delay = Disturbance(Arc::new(|| {
        std::thread::sleep(Duration::from_micros(if fastrand::u8(..64) == 0 { fastrand::u64(..1000) } else { 0 }));
        Ok(())
    }));
    for &percent in cached {
        for (reads, disturbance) in [("plain", None), ("delayed", Some(delay.clone()))] {
            let mut executor = model.load(gpu, Some(Streaming { disturbance, ..model.streaming(percent) }))?;
            for pass in ["cold", "warm"] {
                let label = format!("{} MiB, {reads} reads, {pass}", executor.memory().experts >> 20);
                if bits(&mut executor)? != expected {
                    return Err(format!("{label}: the logits differ").into());
                }
                println!(
                    "{label}: {} logits the same; {:?}",
                    expected.len(),
                    executor.expert_counts().unwrap_or_default()
                );
            }
        }
    }
    Ok(())
}
