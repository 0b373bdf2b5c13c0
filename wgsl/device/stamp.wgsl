// Ends a window that samples nothing. Metal does not report a failed command buffer, so the host checks this.
#include "lib/window.wgsl"

var<storage, read_write> results: Results;

@compute @workgroup_size(1)
fn main() { results.serial = window.serial; }
