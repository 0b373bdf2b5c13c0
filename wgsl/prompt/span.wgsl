// Inputs that one workgroup multiplies by the same weights. They have `count` places from `start` on, where their
// products go. `start` is a multiple of a fragment's side.
struct Span { slot: u32, start: u32, count: u32 }
