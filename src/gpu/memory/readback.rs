//! Brings results to the host.

use std::sync::mpsc;

use bytemuck::Pod;

use crate::gpu::Gpu;
use crate::{Error, Result};

/// A buffer that the host can map.
pub struct Readback {
    pub buffer: wgpu::Buffer,
    mapped: Option<mpsc::Receiver<Result<(), wgpu::BufferAsyncError>>>,
    /// What `mapped` gave, if it was looked at early.
    received: Option<Result<(), wgpu::BufferAsyncError>>,
}

impl Readback {
    pub fn new(gpu: &Gpu, size: usize) -> Result<Self> {
        let usage = wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST;
        Ok(Self { buffer: gpu.buffer("readback", size, usage)?, mapped: None, received: None })
    }

    /// Submits `encoder`, and returns `source` as that leaves it.
    pub fn fetch<T: Pod>(gpu: &Gpu, mut encoder: wgpu::CommandEncoder, source: &wgpu::Buffer) -> Result<Vec<T>> {
        let mut readback = Self::new(gpu, source.size() as usize)?;
        encoder.copy_buffer_to_buffer(source, 0, &readback.buffer, 0, source.size());
        readback.map_after(&encoder);
        readback.read(gpu, gpu.submit(encoder.finish())?, bytemuck::pod_collect_to_vec)
    }

    /// Maps the buffer once `encoder` has been submitted and has run.
    pub fn map_after(&mut self, encoder: &wgpu::CommandEncoder) {
        let (sender, receiver) = mpsc::channel();
        encoder.map_buffer_on_submit(&self.buffer, wgpu::MapMode::Read, .., move |result| _ = sender.send(result));
        self.mapped = Some(receiver);
    }

    /// Whether [`read`](Self::read) would not have to wait.
    pub fn is_ready(&mut self, gpu: &Gpu) -> bool {
        let has_failed = self.received.is_none() && gpu.poll().is_err();
        self.received = self.received.take().or_else(|| self.mapped.as_ref()?.try_recv().ok());
        has_failed || self.received.is_some()
    }

    /// Waits for that submission. Afterwards the buffer can be used again.
    pub fn read<T>(
        &mut self,
        gpu: &Gpu,
        submission: wgpu::SubmissionIndex,
        parse: impl FnOnce(&[u8]) -> T,
    ) -> Result<T> {
        let failed = |cause: &dyn std::fmt::Display| Error::Device(format!("a result could not be read: {cause}"));
        if self.received.is_none() {
            gpu.wait(submission)?;
        }
        // Another thread that polls the device may be the one to run the callback.
        let mapped = self.mapped.take().and_then(|receiver| self.received.take().or_else(|| receiver.recv().ok()));
        mapped.ok_or_else(|| failed(&"it was never mapped"))?.map_err(|error| failed(&error))?;
        let parsed = parse(&self.buffer.get_mapped_range(..).map_err(|error| failed(&error))?);
        self.buffer.unmap();
        Ok(parsed)
    }
}
