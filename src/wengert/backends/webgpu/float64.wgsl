// Emulates float64 arithmetic with integers, rounding to nearest as IEEE 754 specifies. Few adapters support float64,
// and none supports all of these operations. A float64 is a `vec2u` of its low and its high word.
// The integer helpers are in integers.wgsl. WGSL's `select(a, b, condition)` returns `b` if the condition is true.

// The magnitude of a finite, nonzero number is `significand * 2^(exponent - 62)`.
struct Parts { sign: u32, exponent: i32, significand: vec2u }

fn from_high_word(sign: u32, high: u32) -> vec2u { return vec2u(0u, (sign << 31u) | high); }
fn infinity_f64(sign: u32) -> vec2u { return from_high_word(sign, 0x7FF00000u); }
fn nan_f64() -> vec2u { return vec2u(0u, 0x7FF80000u); }
fn abs_f64(x: vec2u) -> vec2u { return x & vec2u(0xFFFFFFFFu, 0x7FFFFFFFu); }
fn negative_f64(x: vec2u) -> vec2u { return x ^ from_high_word(1u, 0u); }
fn copysign_f64(x: vec2u, y: vec2u) -> vec2u { return abs_f64(x) | from_high_word(top_bit(y), 0u); }
fn isnan_f64(x: vec2u) -> bool { return less_u64(infinity_f64(0u), abs_f64(x)); }
fn isinf_f64(x: vec2u) -> bool { return equal_u64(infinity_f64(0u), abs_f64(x)); }
fn iszero_f64(x: vec2u) -> bool { return is_zero(abs_f64(x)); }

// Returns an int64 that orders numbers as their values do. Both zeros give 0.
fn order_key_f64(x: vec2u) -> vec2u { return negate_if(top_bit(x), abs_f64(x)); }
fn equal_f64(x: vec2u, y: vec2u) -> bool { return !isnan_f64(x) && equal_u64(order_key_f64(x), order_key_f64(y)); }
fn less_f64(x: vec2u, y: vec2u) -> bool {
    return !isnan_f64(x) && !isnan_f64(y) && less_i64(order_key_f64(x), order_key_f64(y));
}

// Shifts right, and sets the lowest bit (the sticky bit) if any nonzero bit was shifted out.
fn shift_right_sticky(x: vec2u, n: i32) -> vec2u {
    let k = u32(clamp(n, 0, 63));
    let kept = shift_right(x, k);
    return kept | widen_unsigned(u32(!equal_u64(shift_left(kept, k), x)));
}

// Returns the same number with the leading 1 of its significand at bit 62.
fn normalize_parts(sign: u32, exponent: i32, significand: vec2u) -> Parts {
    let zeros = leading_zeros(significand);
    let shifted = select(shift_left(significand, (zeros - 1u) & 63u), shift_right_sticky(significand, 1), zeros == 0u);
    return Parts(sign, exponent + 1 - i32(zeros), shifted);
}

fn unpack_f64(x: vec2u) -> Parts {
    let biased_exponent = i32((x.y >> 20u) & 0x7FFu);
    let significand = vec2u(x.x, (x.y & 0xFFFFFu) | (u32(biased_exponent > 0) << 20u));
    // 1013 is the bias 1023, plus the 52 fraction bits, minus the 62 of `Parts`.
    return normalize_parts(top_bit(x), max(biased_exponent, 1) - 1013, significand);
}

// Returns the bits of |x| in the float format with this many fraction bits and this bias. Overflow gives infinity.
fn round_to_format(x: Parts, fraction_bits: u32, bias: i32) -> vec2u {
    let biased_exponent = min(x.exponent + bias, 2 * bias + 1);
    let significand = shift_right_sticky(x.significand, 1 - biased_exponent);
    let dropped_bits = 62u - fraction_bits;
    // Adding half of the last place rounds a tie up. Adding one less to an even significand rounds a tie to even.
    let half = shift_left(widen_unsigned(1u), dropped_bits - 1u);
    let is_even = 1u - (shift_right(significand, dropped_bits).x & 1u);
    let rounded = shift_right(add_u64(significand, subtract_u64(half, widen_unsigned(is_even))), dropped_bits);
    // The leading 1 of the significand carries into the exponent field.
    let bits = add_u64(rounded, shift_left(widen_unsigned(u32(max(biased_exponent, 1) - 1)), fraction_bits));
    let infinity = shift_left(widen_unsigned(u32(2 * bias + 1)), fraction_bits);
    return select(select(infinity, bits, less_u64(bits, infinity)), vec2u(), is_zero(x.significand));
}

fn pack_f64(sign: u32, exponent: i32, significand: vec2u) -> vec2u {
    return round_to_format(normalize_parts(sign, exponent, significand), 52u, 1023) | from_high_word(sign, 0u);
}

fn add_f64(x: vec2u, y: vec2u) -> vec2u {
    let y_is_larger = less_u64(abs_f64(x), abs_f64(y));
    let large = select(x, y, y_is_larger);
    let small = select(y, x, y_is_larger);
    if equal_u64(x, negative_f64(y)) {
        return select(vec2u(), nan_f64(), isinf_f64(x) || isnan_f64(x));
    }
    if isnan_f64(large) || isinf_f64(large) || iszero_f64(small) {
        return large;
    }
    let a = unpack_f64(large);
    let b = unpack_f64(small);
    let term = negate_if(a.sign ^ b.sign, shift_right_sticky(b.significand, a.exponent - b.exponent));
    return pack_f64(a.sign, a.exponent, add_u64(a.significand, term));
}

fn subtract_f64(x: vec2u, y: vec2u) -> vec2u { return add_f64(x, negative_f64(y)); }

fn multiply_f64(x: vec2u, y: vec2u) -> vec2u {
    if isnan_f64(x) || isnan_f64(y) || isinf_f64(x) || isinf_f64(y) {
        let is_nan = isnan_f64(x) || isnan_f64(y) || iszero_f64(x) || iszero_f64(y);
        return select(infinity_f64(top_bit(x ^ y)), nan_f64(), is_nan);
    }
    let a = unpack_f64(x);
    let b = unpack_f64(y);
    let low = widening_multiply(a.significand.x, b.significand.x);
    let cross_terms = add_u64(
        widening_multiply(a.significand.x, b.significand.y),
        widening_multiply(a.significand.y, b.significand.x),
    );
    let middle = add_u64(cross_terms, widen_unsigned(low.y));
    let high = add_u64(widening_multiply(a.significand.y, b.significand.y), widen_unsigned(middle.y));
    // The product is scaled by 2^124, so its upper 64 bits are scaled by 2^60, which is 2 bits less than in `Parts`.
    return pack_f64(a.sign ^ b.sign, a.exponent + b.exponent + 2, high | widen_unsigned(u32((low.x | middle.x) != 0u)));
}

fn divide_f64(x: vec2u, y: vec2u) -> vec2u {
    if isnan_f64(x) || isnan_f64(y) || (isinf_f64(x) && isinf_f64(y)) || (iszero_f64(x) && iszero_f64(y)) {
        return nan_f64();
    }
    if isinf_f64(x) || iszero_f64(y) || isinf_f64(y) {
        return select(infinity_f64(top_bit(x ^ y)), from_high_word(top_bit(x ^ y), 0u), isinf_f64(y));
    }
    let a = unpack_f64(x);
    let b = unpack_f64(y);
    var remainder = a.significand;
    var quotient = vec2u();
    for (var n = 0; n < 63; n++) {
        let fits = !less_u64(remainder, b.significand);
        remainder = shift_left(select(remainder, subtract_u64(remainder, b.significand), fits), 1u);
        quotient = shift_left(quotient, 1u) | widen_unsigned(u32(fits));
    }
    return pack_f64(a.sign ^ b.sign, a.exponent - b.exponent, quotient | widen_unsigned(u32(!is_zero(remainder))));
}

// Finds 56 bits of the root, one at a time, which is enough to round to 53.
fn sqrt_f64(x: vec2u) -> vec2u {
    if iszero_f64(x) || top_bit(x) == 1u || isinf_f64(x) || isnan_f64(x) {
        return select(x, nan_f64(), top_bit(x) == 1u && !iszero_f64(x));
    }
    let a = unpack_f64(x);
    var radicand = shift_left(a.significand, u32(a.exponent & 1));
    var remainder = vec2u();
    var root = vec2u();
    for (var n = 0; n < 56; n++) {
        remainder = shift_left(remainder, 2u) | widen_unsigned(radicand.y >> 30u);
        radicand = shift_left(radicand, 2u);
        let trial = shift_left(root, 2u) | widen_unsigned(1u);
        let fits = !less_u64(remainder, trial);
        remainder = select(remainder, subtract_u64(remainder, trial), fits);
        root = shift_left(root, 1u) | widen_unsigned(u32(fits));
    }
    return pack_f64(0u, a.exponent >> 1u, shift_left(root, 7u) | widen_unsigned(u32(!is_zero(remainder))));
}

fn trunc_f64(x: vec2u) -> vec2u {
    let fraction_bits = 1075 - i32((x.y >> 20u) & 0x7FFu);  // 1075 is the bias plus the 52 fraction bits.
    let n = u32(select(max(fraction_bits, 0), 63, fraction_bits > 52));
    return shift_left(shift_right(x, n), n);
}

fn floor_f64(x: vec2u) -> vec2u {
    let truncated = trunc_f64(x);
    // The constant is -1.
    return select(truncated, add_f64(truncated, from_high_word(1u, 0x3FF00000u)), less_f64(x, truncated));
}

fn ceil_f64(x: vec2u) -> vec2u { return negative_f64(floor_f64(negative_f64(x))); }

// From 2^52 on, every float64 is an integer. So adding and subtracting 2^52 rounds to the nearest integer.
fn rint_f64(x: vec2u) -> vec2u {
    let two_to_52 = vec2u(0u, 0x43300000u);
    let nearest = subtract_f64(add_f64(abs_f64(x), two_to_52), two_to_52);
    return select(x, copysign_f64(nearest, x), less_u64(abs_f64(x), two_to_52));
}

// Logarithms, accurate to a few units in the last place. For a mantissa m near 1,
// log(m) = 2 * atanh((m - 1) / (m + 1)).

fn one_f64() -> vec2u { return vec2u(0u, 0x3FF00000u); }

fn log_f64(x: vec2u) -> vec2u {
    if iszero_f64(x) || top_bit(x) == 1u || isinf_f64(x) || isnan_f64(x) {
        return select(select(x, nan_f64(), top_bit(x) == 1u), infinity_f64(1u), iszero_f64(x));
    }
    let a = unpack_f64(x);
    let is_halved = i32(a.significand.y > 0x5A827999u);  // The mantissa exceeds sqrt(2).
    let mantissa = pack_f64(0u, -is_halved, a.significand);
    let s = divide_f64(subtract_f64(mantissa, one_f64()), add_f64(mantissa, one_f64()));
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
    // The constant is log(2).
    let exponent_term = multiply_f64(i64_to_f64(widen_signed(a.exponent + is_halved)), vec2u(0xFEFA39EFu, 0x3FE62E42u));
    return add_f64(exponent_term, multiply_f64(s, total));
}

fn log1p_f64(x: vec2u) -> vec2u {
    let sum = add_f64(one_f64(), x);
    // This makes up for the part of x that was rounded away in the sum.
    let correction = divide_f64(subtract_f64(x, subtract_f64(sum, one_f64())), sum);
    let total = add_f64(log_f64(sum), select(correction, vec2u(), isnan_f64(correction)));
    return select(total, x, equal_u64(sum, one_f64()));
}

// Returns `exp(x) - 1` for `abs(x) <= 0.5`, from its Taylor series.
fn expm1_series(x: vec2u) -> vec2u {
    var total = vec2u();
    for (var n = 15; n > 0; n--) {
        total = multiply_f64(add_f64(total, one_f64()), divide_f64(x, i64_to_f64(widen_signed(n))));
    }
    return total;
}

fn exp_f64(x: vec2u) -> vec2u {
    if !less_f64(abs_f64(x), vec2u(0x00000000u, 0x40877000u)) {  // From 750 on, the result is infinite or 0.
        return select(select(infinity_f64(0u), vec2u(), top_bit(x) == 1u), x, isnan_f64(x));
    }
    let doublings = rint_f64(multiply_f64(x, vec2u(0x652B82FEu, 0x3FF71547u)));  // The factor is 1 / log(2).
    // log(2) is split in two, so that the product with its first part is exact.
    let coarse = subtract_f64(x, multiply_f64(doublings, vec2u(0xFEE00000u, 0x3FE62E42u)));
    let reduced = subtract_f64(coarse, multiply_f64(doublings, vec2u(0x35793C76u, 0x3DEA39EFu)));
    let a = unpack_f64(add_f64(one_f64(), expm1_series(reduced)));
    return pack_f64(0u, a.exponent + bitcast<i32>(f64_to_i64(doublings).x), a.significand);
}

fn expm1_f64(x: vec2u) -> vec2u {
    if less_f64(abs_f64(x), vec2u(0x00000000u, 0x3FE00000u)) {  // 0.5
        return expm1_series(x);
    }
    return subtract_f64(exp_f64(x), one_f64());
}

// Conversions

fn f32_to_f64(x: f32) -> vec2u {
    let bits = bitcast<u32>(x);
    let biased_exponent = i32((bits >> 23u) & 0xFFu);
    if biased_exponent == 255 {
        return select(infinity_f64(bits >> 31u), nan_f64(), isnan_f32(x));
    }
    let significand = widen_unsigned((bits & 0x7FFFFFu) | (u32(biased_exponent > 0) << 23u));
    // 88 is the bias 127, plus the 23 fraction bits, minus the 62 of `Parts`.
    return pack_f64(bits >> 31u, max(biased_exponent, 1) - 88, significand);
}

fn pack_f32(x: Parts) -> f32 { return bitcast<f32>(round_to_format(x, 23u, 127).x | (x.sign << 31u)); }
fn f64_to_f32(x: vec2u) -> f32 { return select(pack_f32(unpack_f64(x)), nan_f32(), isnan_f64(x)); }
fn u64_to_f32(x: vec2u) -> f32 { return pack_f32(normalize_parts(0u, 62, x)); }
fn i64_to_f32(x: vec2u) -> f32 { return pack_f32(normalize_parts(top_bit(x), 62, abs_i64(x))); }
fn u64_to_f64(x: vec2u) -> vec2u { return pack_f64(0u, 62, x); }
fn i64_to_f64(x: vec2u) -> vec2u { return pack_f64(top_bit(x), 62, abs_i64(x)); }

// A number that does not fit in 64 bits becomes the least int64, so that a bounds check rejects it as an index.
fn f64_to_i64(x: vec2u) -> vec2u {
    let a = unpack_f64(x);
    let truncated = shift_right(a.significand, u32(clamp(62 - a.exponent, 0, 63)));
    let magnitude = select(truncated, shift_left(a.significand, 1u), a.exponent == 63);
    return select(negate_if(a.sign, magnitude), vec2u(0u, 1u << 31u), a.exponent > 63);
}
