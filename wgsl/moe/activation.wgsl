fn activate(gate: f32, up: f32) -> f32 {
#if clamped
    let g = limit(gate, LOWEST, 7.0);
    return g * sigmoid(1.702 * g) * (limit(up, -7.0, 7.0) + 1.0);
#else
    return silu(gate) * up;
#endif
}
