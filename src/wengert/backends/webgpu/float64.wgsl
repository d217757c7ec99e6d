// The arithmetic of float64 in integers, rounded to nearest as IEEE 754 says. Few adapters have it, and none all of it.

// A finite number other than zero is `digits * 2^(exponent - 62)`.
struct Parts { sign: u32, exponent: i32, digits: vec2u }

fn signed_f64(sign: u32, high: u32) -> vec2u { return vec2u(0u, (sign << 31u) | high); }
fn infinity_f64(sign: u32) -> vec2u { return signed_f64(sign, 0x7FF00000u); }
fn nan_f64() -> vec2u { return vec2u(0u, 0x7FF80000u); }
fn abs_f64(x: vec2u) -> vec2u { return x & vec2u(0xFFFFFFFFu, 0x7FFFFFFFu); }
fn negative_f64(x: vec2u) -> vec2u { return x ^ signed_f64(1u, 0u); }
fn copysign_f64(x: vec2u, y: vec2u) -> vec2u { return abs_f64(x) | signed_f64(top_bit(y), 0u); }
fn isnan_f64(x: vec2u) -> bool { return less_u64(infinity_f64(0u), abs_f64(x)); }
fn isinf_f64(x: vec2u) -> bool { return equal_u64(infinity_f64(0u), abs_f64(x)); }
fn iszero_f64(x: vec2u) -> bool { return is_zero(abs_f64(x)); }
fn rank_f64(x: vec2u) -> vec2u { return negated_if(top_bit(x), abs_f64(x)); }
fn equal_f64(x: vec2u, y: vec2u) -> bool { return !isnan_f64(x) && equal_u64(rank_f64(x), rank_f64(y)); }
fn less_f64(x: vec2u, y: vec2u) -> bool { return !isnan_f64(x) && !isnan_f64(y) && less_i64(rank_f64(x), rank_f64(y)); }

// The lowest bit tells whether anything was shifted out.
fn right_sticky(x: vec2u, n: i32) -> vec2u {
    let k = u32(clamp(n, 0, 63));
    let kept = right(x, k);
    return kept | wide(u32(!equal_u64(left(kept, k), x)));
}

// With the leading one at bit 62.
fn normal(sign: u32, exponent: i32, digits: vec2u) -> Parts {
    let zeros = leading_zeros(digits);
    let moved = select(left(digits, (zeros - 1u) & 63u), right_sticky(digits, 1), zeros == 0u);
    return Parts(sign, exponent + 1 - i32(zeros), moved);
}

fn parts_f64(x: vec2u) -> Parts {
    let field = i32((x.y >> 20u) & 0x7FFu);
    return normal(top_bit(x), max(field, 1) - 1013, vec2u(x.x, (x.y & 0xFFFFFu) | (u32(field > 0) << 20u)));
}

// The bits, without the sign, in a format with so many bits of fraction and this bias. Too much becomes infinity.
fn rounded(x: Parts, fraction: u32, bias: i32) -> vec2u {
    let field = min(x.exponent + bias, 2 * bias + 1);
    let digits = right_sticky(x.digits, 1 - field);
    let spare = 62u - fraction;
    let to_even = subtract_u64(left(wide(1u), spare - 1u), wide(1u - (right(digits, spare).x & 1u)));
    let bits = add_u64(right(add_u64(digits, to_even), spare), left(wide(u32(max(field, 1) - 1)), fraction));
    let infinity = left(wide(u32(2 * bias + 1)), fraction);
    return select(select(infinity, bits, less_u64(bits, infinity)), vec2u(), is_zero(x.digits));
}

fn packed(sign: u32, exponent: i32, digits: vec2u) -> vec2u {
    return rounded(normal(sign, exponent, digits), 52u, 1023) | signed_f64(sign, 0u);
}

fn add_f64(x: vec2u, y: vec2u) -> vec2u {
    let swaps = less_u64(abs_f64(x), abs_f64(y));
    let large = select(x, y, swaps);
    let small = select(y, x, swaps);
    if equal_u64(x, negative_f64(y)) {
        return select(vec2u(), nan_f64(), isinf_f64(x) || isnan_f64(x));
    }
    if isnan_f64(large) || isinf_f64(large) || iszero_f64(small) {
        return large;
    }
    let a = parts_f64(large);
    let b = parts_f64(small);
    let term = negated_if(a.sign ^ b.sign, right_sticky(b.digits, a.exponent - b.exponent));
    return packed(a.sign, a.exponent, add_u64(a.digits, term));
}

fn subtract_f64(x: vec2u, y: vec2u) -> vec2u { return add_f64(x, negative_f64(y)); }

fn multiply_f64(x: vec2u, y: vec2u) -> vec2u {
    if isnan_f64(x) || isnan_f64(y) || isinf_f64(x) || isinf_f64(y) {
        let is_nan = isnan_f64(x) || isnan_f64(y) || iszero_f64(x) || iszero_f64(y);
        return select(infinity_f64(top_bit(x ^ y)), nan_f64(), is_nan);
    }
    let a = parts_f64(x);
    let b = parts_f64(y);
    let low = whole_product(a.digits.x, b.digits.x);
    let crossed = add_u64(whole_product(a.digits.x, b.digits.y), whole_product(a.digits.y, b.digits.x));
    let middle = add_u64(crossed, wide(low.y));
    let high = add_u64(whole_product(a.digits.y, b.digits.y), wide(middle.y));
    return packed(a.sign ^ b.sign, a.exponent + b.exponent + 2, high | wide(u32((low.x | middle.x) != 0u)));
}

fn divide_f64(x: vec2u, y: vec2u) -> vec2u {
    if isnan_f64(x) || isnan_f64(y) || (isinf_f64(x) && isinf_f64(y)) || (iszero_f64(x) && iszero_f64(y)) {
        return nan_f64();
    }
    if isinf_f64(x) || iszero_f64(y) || isinf_f64(y) {
        return select(infinity_f64(top_bit(x ^ y)), signed_f64(top_bit(x ^ y), 0u), isinf_f64(y));
    }
    let a = parts_f64(x);
    let b = parts_f64(y);
    var rest = a.digits;
    var quotient = vec2u();
    for (var n = 0; n < 63; n++) {
        let fits = !less_u64(rest, b.digits);
        rest = left(select(rest, subtract_u64(rest, b.digits), fits), 1u);
        quotient = left(quotient, 1u) | wide(u32(fits));
    }
    return packed(a.sign ^ b.sign, a.exponent - b.exponent, quotient | wide(u32(!is_zero(rest))));
}

fn sqrt_f64(x: vec2u) -> vec2u {
    if iszero_f64(x) || top_bit(x) == 1u || isinf_f64(x) || isnan_f64(x) {
        return select(x, nan_f64(), top_bit(x) == 1u && !iszero_f64(x));
    }
    let a = parts_f64(x);
    var pairs = left(a.digits, u32(a.exponent & 1));
    var rest = vec2u();
    var root = vec2u();
    for (var n = 0; n < 56; n++) {
        rest = left(rest, 2u) | wide(pairs.y >> 30u);
        pairs = left(pairs, 2u);
        let trial = left(root, 2u) | wide(1u);
        let fits = !less_u64(rest, trial);
        rest = select(rest, subtract_u64(rest, trial), fits);
        root = left(root, 1u) | wide(u32(fits));
    }
    return packed(0u, a.exponent >> 1u, left(root, 7u) | wide(u32(!is_zero(rest))));
}

fn trunc_f64(x: vec2u) -> vec2u {
    let below = 1075 - i32((x.y >> 20u) & 0x7FFu);
    let n = u32(select(max(below, 0), 63, below > 52));
    return left(right(x, n), n);
}

fn floor_f64(x: vec2u) -> vec2u {
    let whole = trunc_f64(x);
    return select(whole, add_f64(whole, signed_f64(1u, 0x3FF00000u)), less_f64(x, whole));
}

fn ceil_f64(x: vec2u) -> vec2u { return negative_f64(floor_f64(negative_f64(x))); }

fn rint_f64(x: vec2u) -> vec2u {
    let no_fraction = vec2u(0u, 0x43300000u);
    let nearest = subtract_f64(add_f64(abs_f64(x), no_fraction), no_fraction);
    return select(x, copysign_f64(nearest, x), less_u64(abs_f64(x), no_fraction));
}

// The logarithm, within a few units in the last place. It is twice the series of atanh, for digits near 1.

fn one_f64() -> vec2u { return vec2u(0u, 0x3FF00000u); }

fn log_f64(x: vec2u) -> vec2u {
    if iszero_f64(x) || top_bit(x) == 1u || isinf_f64(x) || isnan_f64(x) {
        return select(select(x, nan_f64(), top_bit(x) == 1u), infinity_f64(1u), iszero_f64(x));
    }
    let a = parts_f64(x);
    let halves = i32(a.digits.y > 0x5A827999u);  // the root of 2
    let rest = packed(0u, -halves, a.digits);
    let s = divide_f64(subtract_f64(rest, one_f64()), add_f64(rest, one_f64()));
    let square = multiply_f64(s, s);
    var series = array(  // 2 / 21, 2 / 19, and so on
        vec2u(0x18618618u, 0x3FB86186u), vec2u(0xBCA1AF28u, 0x3FBAF286u), vec2u(0x1E1E1E1Eu, 0x3FBE1E1Eu),
        vec2u(0x11111111u, 0x3FC11111u), vec2u(0x13B13B14u, 0x3FC3B13Bu), vec2u(0x745D1746u, 0x3FC745D1u),
        vec2u(0x1C71C71Cu, 0x3FCC71C7u), vec2u(0x92492492u, 0x3FD24924u), vec2u(0x9999999Au, 0x3FD99999u),
        vec2u(0x55555555u, 0x3FE55555u), vec2u(0x00000000u, 0x40000000u),
    );
    var total = vec2u();
    for (var n = 0; n < 11; n++) {
        total = add_f64(multiply_f64(total, square), series[n]);
    }
    let twos = multiply_f64(i64_to_f64(widen_signed(a.exponent + halves)), vec2u(0xFEFA39EFu, 0x3FE62E42u));
    return add_f64(twos, multiply_f64(s, total));
}

fn log1p_f64(x: vec2u) -> vec2u {
    let sum = add_f64(one_f64(), x);
    let lost = divide_f64(subtract_f64(x, subtract_f64(sum, one_f64())), sum);
    let total = add_f64(log_f64(sum), select(lost, vec2u(), isnan_f64(lost)));
    return select(total, x, equal_u64(sum, one_f64()));
}

// Conversions

fn f32_to_f64(x: f32) -> vec2u {
    let bits = bitcast<u32>(x);
    let field = i32((bits >> 23u) & 0xFFu);
    if field == 255 {
        return select(infinity_f64(bits >> 31u), nan_f64(), isnan_f32(x));
    }
    return packed(bits >> 31u, max(field, 1) - 88, wide((bits & 0x7FFFFFu) | (u32(field > 0) << 23u)));
}

fn single(x: Parts) -> f32 { return bitcast<f32>(rounded(x, 23u, 127).x | (x.sign << 31u)); }
fn f64_to_f32(x: vec2u) -> f32 { return select(single(parts_f64(x)), nan_f32(), isnan_f64(x)); }
fn u64_to_f32(x: vec2u) -> f32 { return single(normal(0u, 62, x)); }
fn i64_to_f32(x: vec2u) -> f32 { return single(normal(top_bit(x), 62, abs_i64(x))); }
fn u64_to_f64(x: vec2u) -> vec2u { return packed(0u, 62, x); }
fn i64_to_f64(x: vec2u) -> vec2u { return packed(top_bit(x), 62, abs_i64(x)); }

// What does not fit becomes the least integer, which an index check sees.
fn f64_to_i64(x: vec2u) -> vec2u {
    let a = parts_f64(x);
    let size = select(right(a.digits, u32(clamp(62 - a.exponent, 0, 63))), left(a.digits, 1u), a.exponent == 63);
    return select(negated_if(a.sign, size), vec2u(0u, 1u << 31u), a.exponent > 63);
}
