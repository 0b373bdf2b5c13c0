// Wraps any kernel, which is cut where the body of its `main` begins, so that it does nothing after a miss.
{{ head }}
    if halted != 0 { return; }
{{ body }}

var<uniform> halted: u32; // a word of `Halt` in admit.wgsl
