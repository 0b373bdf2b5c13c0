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

// The IQ2 and IQ3 codebooks are laid out for these two, so that one operation both picks a pair of magnitudes
// and gives it its signs: nothing of `signs` ever moves onto a magnitude, nor the reverse.

// An IQ2 entry has weights i and i + 4 in the halves of word i / 2, at bit 3 or (odd i) 9. Bit 2 of every magnitude
// is clear. `signs` has a sign per weight from bit `first` on, and no other. They come out divided by FIELD / 8.
fn signed_octet(entry: vec2<u32>, signs: u32, first: u32) -> mat2x4<f32> {
    let spread = (signs * (0x01001000u >> first)) & 0xf000f000;
    let a = unpack2x16float((entry.x | (spread << 3)) & 0x81f881f8);
    let b = unpack2x16float(((entry.x >> 6) | (spread << 2)) & 0x81f881f8);
    let c = unpack2x16float((entry.y | (spread << 1)) & 0x81f881f8);
    let d = unpack2x16float(((entry.y >> 6) | spread) & 0x81f881f8);
    return mat2x4(a.x, b.x, c.x, d.x, a.y, b.y, c.y, d.y);
}

// Bits 2 and 3 of those magnitudes are always 0 and 1, so the second word, rotated by a byte, fits the first one's gaps.
fn unfold_octet(both: u32) -> vec2<u32> {
    return (vec2(both, (both >> 8) | (both << 24)) & vec2(0x67986798)) | vec2(0x10401040);
}

// An IQ3 entry has weights i and i + 2 in its halves, at bit 5 or (odd i) 10, in five bits each. `signs` are those of
// two entries, as above, and `second` says which this is. They come out divided by FIELD / 32.
fn signed_quad(entry: u32, signs: u32, first: u32, second: u32) -> vec4<f32> {
    let spread = ((signs * (0x01000400u >> first)) & 0xcc00cc00) << (4 - 4 * second);
    return interleave((entry | (spread << 1)) & 0x83e083e0, ((entry >> 5) | spread) & 0x83e083e0);
}

// Byte `index` of a word, left at bit 0 or 8.
fn byte_in_place(word: u32, index: u32) -> u32 { return (word >> (index / 2 * 16)) & (0xffu << (index % 2 * 8)); }

fn bits(word: u32, first: u32, count: u32) -> u32 { return (word >> first) & ((1u << count) - 1); }

// Seven stored signs, and an eighth that makes the count of negative weights even. The three bits above it are noise,
// which the spreading of signs masks off.
fn with_parity(signs: u32) -> u32 { return signs | (countOneBits(signs) << 7); }

// The codebook formats' group scales stand for the odd numbers.
fn odd_number(code: u32) -> f32 { return f32(2 * code + 1); }

fn odd_nibbles(byte: u32) -> vec2<f32> { return vec2(odd_number(byte & 15), odd_number(byte >> 4)); }
