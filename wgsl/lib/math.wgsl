// Metal compiles with fast maths: arguments are clamped, and NaN is told by its bits.
const LOWEST = -1e38;

fn is_nan(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffff) > 0x7f800000; }
fn is_finite(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffff) < 0x7f800000; }

// Unlike `clamp`, keeps a NaN, so that it reaches the logits and fails the request.
fn limit(x: f32, low: f32, high: f32) -> f32 { return select(clamp(x, low, high), x, is_nan(x)); }

fn bounded_exp(x: f32) -> f32 { return exp(limit(x, -87.0, 87.0)); }
fn sigmoid(x: f32) -> f32 { return 1.0 / (1.0 + bounded_exp(-x)); }
fn silu(x: f32) -> f32 { return x * sigmoid(x); }

// `log` is too coarse near 1.
fn log_one_plus(x: f32) -> f32 {
    let series = x * fma(x, fma(x, fma(x, -0.25, 1.0 / 3.0), -0.5), 1.0);
    return select(log(1.0 + x), series, abs(x) < 0.03125);
}

fn softplus(x: f32) -> f32 { return select(log_one_plus(bounded_exp(x)), x, x > 20.0); }

fn sum_of(v: vec4<f32>) -> f32 { return (v.x + v.y) + (v.z + v.w); }

// `sum` plus a dot product, in a fixed order.
fn chain(w: vec4<f32>, x: vec4<f32>, sum: f32) -> f32 {
    return fma(w.w, x.w, fma(w.z, x.z, fma(w.y, x.y, fma(w.x, x.x, sum))));
}

fn inverse_rms(squares: f32, count: f32, epsilon: f32) -> f32 { return inverseSqrt(fma(squares, 1.0 / count, epsilon)); }
