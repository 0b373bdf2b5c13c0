// Only reads, to measure the memory's bandwidth.
var<storage, read> data: array<vec4<u32>>; // [workgroups][8][256]
var<storage, read_write> out: array<u32>; // [1]

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    var sum = vec4(0u);
#for i in range(8)
    sum += data[id.x * 2048 + {{256 * i}} + thread];
#endfor
    // Keeps the loads alive, and is hardly ever true.
    if sum.x + sum.y + sum.z + sum.w == 0x9e3779b9 { out[0] = thread; }
}
