// Wraps any kernel, which is cut where the body of its `main` begins, so that it does nothing after a miss.
{{ head }}
#if admits
    if halt.layer != 0 {
        halt.earlier = 1;
        return;
    }
#else
    if halted != 0 { return; }
#endif
{{ body }}

var<uniform> halted: u32; // a word of `Halt` in slots.wgsl
