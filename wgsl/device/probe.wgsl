// Reports the subgroup size, and whether subgroups are runs of consecutive threads, as all kernels assume.
var<storage, read_write> out: array<u32>; // [256]: the size, or 0

@compute @workgroup_size(256)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(subgroup_size) size: u32) {
    let neighbours = all(vec2(subgroupShuffleXor(thread, 1u), subgroupShuffleXor(thread, size / 2)) == (vec2(thread) ^ vec2(1, size / 2)));
    let whole = all(vec2(subgroupMin(thread), subgroupAdd(1u)) == vec2(thread / size * size, size));
    out[thread] = select(0, size, neighbours && whole);
}
