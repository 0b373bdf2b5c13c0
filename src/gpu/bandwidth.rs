//! Measures how fast a kernel can read the GPU's memory.

use std::time::{Duration, Instant};

use serde_json::json;

use super::Gpu;
use super::shader::Library;
use crate::Result;

/// Far more than any cache holds.
const SIZE: usize = 512 << 20;
const WORKGROUP_BYTES: usize = 32 << 10;
/// A round grows until the cost of submitting it no longer counts.
const ROUND: Duration = Duration::from_millis(20);

impl Gpu {
    /// Bytes a second.
    pub fn bandwidth(&self) -> Result<f64> {
        let size = SIZE.min(self.target.binding_limit) / WORKGROUP_BYTES * WORKGROUP_BYTES;
        let (data, out) = (self.storage("bandwidth", size)?, self.storage("bandwidth", 4)?);
        // Some GPUs compress zeros.
        let mut noise = vec![0; size.min(16 << 20)];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        for start in (0..size).step_by(noise.len()) {
            self.queue.write_buffer(&data, start as u64, &noise[..noise.len().min(size - start)]);
            self.wait(self.submit(self.encoder().finish())?)?;
        }
        let pipeline = Library::built_in().compile(self, "device/read.wgsl", &json!({}), false)?;
        let group =
            pipeline.bind(self, |name| Some(if name == "data" { &data } else { &out }.as_entire_buffer_binding()))?;

        let (mut reads, mut best, mut long_rounds) = (1, 0.0_f64, 0);
        while long_rounds < 3 {
            let mut encoder = self.encoder();
            let mut pass = encoder.begin_compute_pass(&Default::default());
            (0..reads).for_each(|_| pipeline.dispatch(&mut pass, &group, [size / WORKGROUP_BYTES, 1, 1]));
            drop(pass);
            let commands = encoder.finish();
            let start = Instant::now();
            self.wait(self.submit(commands)?)?;
            let time = start.elapsed();
            best = best.max((reads * size) as f64 / time.as_secs_f64());
            if time < ROUND { reads *= 2 } else { long_rounds += 1 }
        }
        Ok(best)
    }
}
