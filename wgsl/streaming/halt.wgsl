// Wraps any kernel, which is cut where the body of its `main` begins, so that it does nothing after a miss.
{{ head }}
#if admits
    // Another workgroup may have found this layer's miss already.
    if halt.layer != 0 && halt.layer != row.layer + 1 {
        halt.earlier = 1;
        return;
    }
#else
    if halted != 0 { return; }
#endif
{{ body }}

var<uniform> halted: u32; // a word of `Halt` in slots.wgsl
