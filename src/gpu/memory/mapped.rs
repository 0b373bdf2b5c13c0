//! Weights that the GPU reads straight from the mapped file, where the system allows that.

use std::hint::black_box;
use std::ops::Range;

use rayon::prelude::*;

use super::PADDING;
#[cfg(target_vendor = "apple")]
use super::apple::wrap;
use super::fixed::View;
use crate::gguf::Tensor;
use crate::gpu::Gpu;

/// Apple silicon's page. A buffer is whole pages, so neighbouring tensors' buffers overlap.
const PAGE: usize = 16 << 10;

/// This part of a tensor and its padding, which is whatever follows in the file. `None` if it must be uploaded.
pub fn map(gpu: &Gpu, tensor: &Tensor, range: Range<usize>) -> Option<View> {
    let (file, at) = tensor.mapping().filter(|_| gpu.zero_copy)?;
    let limits = gpu.device.limits();
    let (start, size) = (at + range.start, (range.len() + PADDING).next_multiple_of(16));
    let span = span(start..start + size, file.len(), limits.min_storage_buffer_offset_alignment as usize)?;
    let pages = Some(&file[span.clone()]).filter(|pages| pages.len() as u64 <= limits.max_buffer_size)?;
    let buffer = wrap(gpu, tensor, pages)?;
    // Otherwise the first window would wait for the disk.
    tensor.prefetch(range.clone());
    tensor.bytes()[range].par_chunks(PAGE).with_min_len(64).for_each(|page| _ = black_box(page[0]));
    Some(View { buffer, offset: (start - span.start) as u64, size: size as u64 })
}

/// The pages that hold `bound`, if it can start a binding and they all belong to the file's mapping.
fn span(bound: Range<usize>, file_bytes: usize, alignment: usize) -> Option<Range<usize>> {
    // The widest load is 16 bytes.
    let fits = bound.start.is_multiple_of(alignment.max(16)) && bound.end.next_multiple_of(PAGE) <= file_bytes;
    fits.then(|| bound.start / PAGE * PAGE..bound.end.next_multiple_of(PAGE))
}

#[cfg(not(any(test, target_vendor = "apple")))]
fn wrap(_: &Gpu, _: &Tensor, _: &[u8]) -> Option<wgpu::Buffer> {
    None
}

/// A copy, so that tests on any system run models at the offsets that Metal sees.
#[cfg(all(test, not(target_vendor = "apple")))]
fn wrap(gpu: &Gpu, tensor: &Tensor, pages: &[u8]) -> Option<wgpu::Buffer> {
    let buffer = gpu.storage(&tensor.name, pages.len()).ok()?;
    gpu.queue.write_buffer(&buffer, 0, pages);
    Some(buffer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_is_whole_pages_of_the_file_or_nothing() {
        assert_eq!(span(32..PAGE, PAGE, 32), Some(0..PAGE));
        assert_eq!(span(PAGE + 64..2 * PAGE + 16, 3 * PAGE + 5, 32), Some(PAGE..3 * PAGE));
        assert_eq!(span(32..PAGE + 16, 2 * PAGE - 1, 32), None, "the padding passes the last whole page");
        assert_eq!(span(16..64, PAGE, 32), None, "a binding cannot start there");
        assert_eq!(span(8..64, PAGE, 4), None, "a wide load would be misaligned");
    }
}
