// Sums a head over a workgroup of 512, in which a thread takes one piece of every SHARES-th entry.
#set shares = [512 // (size // 8), 128] | min
const SHARES = {{shares}}u;

var<workgroup> shares: array<vec4<f32>, 2 * SHARES * PIECES>; // [share][piece][2]

// Component `thread / 2` of the sum, for the first 2 · SIZE threads.
fn sum_shares(thread: u32, own: Piece) -> f32 {
    if thread < SHARES * PIECES {
        shares[2 * thread] = own.low;
        shares[2 * thread + 1] = own.high;
    }
    workgroupBarrier();
    let component = min(thread / 2, SIZE - 1);
    var sum = 0.0;
    if thread < 2 * SIZE {
#for first in range(0, shares, 2)
        sum += select(0.0, shares[min({{first}} + thread % 2, SHARES - 1) * 2 * PIECES + component / 4][component % 4], {{first}} + thread % 2 < SHARES);
#endfor
    }
    workgroupBarrier();
    return sum + subgroupShuffleXor(sum, 1u);
}
