// Small integers become floats by being read as subnormal f16, which is cheaper than a conversion.
// They come out divided by FIELD.
const FIELD = 16777216.0;

fn interleave(even: u32, odd: u32) -> vec4<f32> {
    let a = unpack2x16float(even);
    let b = unpack2x16float(odd);
    return vec4(a.x, b.x, a.y, b.y);
}

// The bits under `mask` in each byte of `word`.
fn fields(word: u32, mask: u32) -> vec4<f32> {
    let both = mask * 0x10001;
    return interleave(word & both, (word >> 8) & both);
}

// step · field + base
fn affine(word: u32, mask: u32, step: f32, base: f32) -> vec4<f32> {
    return fma(fields(word, mask), vec4(step * FIELD), vec4(base));
}

// Each byte of `word`, negated where its bit of `signs`, counted from `first`, is set. `signs` is below 2^14.
fn signed_fields(word: u32, signs: u32, first: u32) -> vec4<f32> {
    let spread = signs | (signs << 14);
    return interleave(
        (word & 0x00ff00ff) | ((spread << (15 - first)) & 0x80008000),
        ((word >> 8) & 0x00ff00ff) | ((spread << (14 - first)) & 0x80008000),
    );
}

fn bits(word: u32, first: u32, count: u32) -> u32 { return (word >> first) & ((1u << count) - 1); }

// Seven stored signs, and an eighth that makes the count of negative weights even.
fn with_parity(signs: u32) -> u32 { return signs | (countOneBits(signs) << 7); }

// The codebook formats' group scales stand for the odd numbers.
fn odd_number(code: u32) -> f32 { return f32(2 * code + 1); }

fn odd_nibbles(byte: u32) -> vec2<f32> { return vec2(odd_number(byte & 15), odd_number(byte >> 4)); }
