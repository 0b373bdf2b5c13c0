// Sums a head over a workgroup in which a thread takes one piece of every SHARES-th entry.
#macro sum_shares(threads, shares)
  #set sharers = 2 if 2 * size <= threads else 1
const SHARES = {{shares}}u;
const SHARERS = {{sharers}}u;

var<workgroup> shares: array<vec4<f32>, 2 * SHARES * PIECES>; // [share][low, high][piece]

fn has_component(thread: u32) -> bool { return thread < SHARERS * SIZE && thread % SHARERS == 0; }

// Component `thread / SHARERS` of the sum, for the threads that have one.
fn sum_shares(thread: u32, own: Piece) -> f32 {
    if thread < SHARES * PIECES {
        shares[thread / PIECES * PIECES + thread] = own.low;
        shares[thread / PIECES * PIECES + thread + PIECES] = own.high;
    }
    workgroupBarrier();
    let component = thread / SHARERS;
    let at = component / 4 % 2 * PIECES + component / 8;
    var sum = 0.0;
    if component < SIZE {
  #for first in range(0, shares, sharers)
        let share{{first}} = {{first}} + thread % SHARERS;
        if {{"true" if first + sharers <= shares else "share" ~ first ~ " < SHARES"}} { sum += shares[share{{first}} * 2 * PIECES + at][component % 4]; }
  #endfor
    }
    workgroupBarrier();
    return sum{{" + subgroupShuffleXor(sum, 1u)" if sharers == 2 else ""}};
}
#endmacro
