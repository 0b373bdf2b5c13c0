//! Times each launch of a window. Metal takes timestamps only at the ends of a pass, so each gets its own.

use std::ops::Range;
use std::time::Duration;

use super::Gpu;
use super::memory::Readback;
use super::program::{Program, Run};
use super::tiles::Site;
use crate::executor::Timing;
use crate::{Error, Result};

/// The most that a query set holds.
const QUERIES: usize = wgpu::QUERY_SET_MAX_QUERIES as usize;

#[derive(Default)]
pub struct Profiler {
    sets: Vec<wgpu::QuerySet>,
    launches: Vec<(Timing, Option<Site>)>,
}

impl Profiler {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        if !gpu.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            return Err(Error::Input(format!("{} has no timestamps to profile with", gpu.info().name)));
        }
        Ok(Self::default())
    }

    pub fn record(
        &mut self,
        gpu: &Gpu,
        encoder: &mut wgpu::CommandEncoder,
        program: &Program,
        launches: Range<usize>,
        run: Run,
    ) {
        for index in launches {
            let launch = &program.plan.launches[index];
            let Some(work) = launch.work_in(run) else { continue };
            let query = 2 * self.launches.len();
            if query.is_multiple_of(QUERIES) {
                let descriptor =
                    wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: QUERIES as u32 };
                self.sets.push(gpu.device.create_query_set(&descriptor));
            }
            let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
                query_set: &self.sets[query / QUERIES],
                beginning_of_pass_write_index: Some((query % QUERIES) as u32),
                end_of_pass_write_index: Some((query % QUERIES) as u32 + 1),
            });
            let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
            program.record(&mut pass, index..index + 1, run);
            self.launches
                .push((Timing { name: launch.name, time: Duration::ZERO, bytes: work.bytes }, launch.site.clone()));
        }
    }

    /// Call once the window has been submitted.
    pub fn finish(mut self, gpu: &Gpu) -> Result<Vec<(Timing, Option<Site>)>> {
        let resolved =
            gpu.buffer("timestamps", 8 * QUERIES, wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC)?;
        let period = f64::from(gpu.queue.get_timestamp_period()) * 1e-9;
        for (set, launches) in self.sets.iter().zip(self.launches.chunks_mut(QUERIES / 2)) {
            let mut encoder = gpu.encoder();
            encoder.resolve_query_set(set, 0..2 * launches.len() as u32, &resolved, 0);
            let ticks: Vec<[u64; 2]> = Readback::fetch(gpu, encoder, &resolved)?;
            for ((timing, _), [start, end]) in launches.iter_mut().zip(ticks) {
                timing.time = Duration::from_secs_f64(end.saturating_sub(start) as f64 * period);
            }
        }
        Ok(self.launches)
    }
}
