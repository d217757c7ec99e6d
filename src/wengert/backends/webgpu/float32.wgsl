// C's math library for float32. A function named `<opcode>_f32` implements that scalar opcode.
//
// A shader compiler may assume that no number is NaN or infinite, so these functions test for both by their bits.
// WGSL's built-in functions have to be accurate only in a part of their range, so few of them are used.
// WGSL's `select(a, b, condition)` returns `b` if the condition is true. The 64-bit helpers are in the other two files.

// Returns x in a form that the shader compiler cannot analyze. The compiler would otherwise fold x - x and x * 0, drop
// a division by zero, and reorder sums. `runtime_zero` is a variable that every shader sets to 0 when it starts.
fn opaque(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) + runtime_zero); }
fn add_f32(x: f32, y: f32) -> f32 { return opaque(x + opaque(y)); }
fn subtract_f32(x: f32, y: f32) -> f32 { return opaque(x - opaque(y)); }
fn multiply_f32(x: f32, y: f32) -> f32 { return opaque(x * y); }
fn divide_f32(x: f32, y: f32) -> f32 { return opaque(x / opaque(y)); }

fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn abs_bits(x: f32) -> u32 { return bitcast<u32>(x) & 0x7FFFFFFFu; }
fn sign_bit(x: f32) -> u32 { return bitcast<u32>(x) & 0x80000000u; }
fn nan_f32() -> f32 { return from_bits(0x7FC00000u); }
fn infinity_f32() -> f32 { return from_bits(0x7F800000u); }
fn isnan_f32(x: f32) -> bool { return abs_bits(x) > 0x7F800000u; }
fn isinf_f32(x: f32) -> bool { return abs_bits(x) == 0x7F800000u; }
fn isfinite_f32(x: f32) -> bool { return abs_bits(x) < 0x7F800000u; }
fn abs_f32(x: f32) -> f32 { return from_bits(abs_bits(x)); }
fn negative_f32(x: f32) -> f32 { return from_bits(bitcast<u32>(x) ^ 0x80000000u); }
fn copysign_f32(x: f32, y: f32) -> f32 { return from_bits(abs_bits(x) | sign_bit(y)); }

// Returns an integer that orders numbers as their values do. Both zeros give 0.
fn order_key_f32(x: f32) -> i32 { return select(i32(abs_bits(x)), -i32(abs_bits(x)), sign_bit(x) != 0u); }
fn equal_f32(x: f32, y: f32) -> bool { return !isnan_f32(x) && order_key_f32(x) == order_key_f32(y); }
fn less_f32(x: f32, y: f32) -> bool { return !isnan_f32(x) && !isnan_f32(y) && order_key_f32(x) < order_key_f32(y); }
fn nan_if(flag: bool, x: f32) -> f32 { return select(x, nan_f32(), flag); }

// Returns `integer` with the sign of x. If x is NaN, or too large to have a fraction, returns x itself.
fn finish_rounding(x: f32, integer: f32) -> f32 {
    return select(x, copysign_f32(integer, x), abs_bits(x) < 0x4B000000u);  // These are the bits of 2^23.
}

fn floor_f32(x: f32) -> f32 { return finish_rounding(x, floor(x)); }
fn ceil_f32(x: f32) -> f32 { return finish_rounding(x, ceil(x)); }
fn trunc_f32(x: f32) -> f32 { return finish_rounding(x, trunc(x)); }
fn rint_f32(x: f32) -> f32 { return finish_rounding(x, round(x)); }
fn sqrt_f32(x: f32) -> f32 { return nan_if(less_f32(x, 0.0), select(x, sqrt(x), isfinite_f32(x))); }

fn nextafter_f32(x: f32, y: f32) -> f32 {
    let key = order_key_f32(x) + select(-1, 1, less_f32(x, y));
    let next = copysign_f32(from_bits(u32(abs(key))), select(x, y, abs_bits(x) == 0u));
    return nan_if(isnan_f32(x) || isnan_f32(y), select(next, y, equal_f32(x, y)));
}

// The magnitude of a finite x is `significand_of(x) * 2^(exponent_field(x) - 150)`.
fn significand_of(x: f32) -> u32 { return (abs_bits(x) & 0x7FFFFFu) | (u32(abs_bits(x) > 0x7FFFFFu) << 23u); }
fn exponent_field(x: f32) -> i32 { return max(i32(abs_bits(x) >> 23u), 1); }

fn fmod_f32(x: f32, y: f32) -> f32 {
    if !isfinite_f32(x) || isnan_f32(y) || abs_bits(y) == 0u || abs_bits(x) < abs_bits(y) {
        return nan_if(!less_f32(abs_f32(x), abs_f32(y)), x);
    }
    var remainder = significand_of(x) % significand_of(y);
    for (var gap = exponent_field(x) - exponent_field(y); gap > 0; gap -= 8) {
        remainder = (remainder << u32(min(gap, 8))) % significand_of(y);
    }
    // `normalize_parts` scales by 2^(exponent - 62), and 88 is 150 - 62.
    return pack_f32(normalize_parts(sign_bit(x) >> 31u, exponent_field(y) - 88, widen_unsigned(remainder)));
}

// Exponentials and logarithms

// In float32, exp(x) rounds to 0 below -104, and overflows above 88.72283.
fn exp_f32(x: f32) -> f32 {
    let finite = select(exp(clamp(x, -110.0, 89.0)), 0.0, less_f32(x, -104.0));
    return nan_if(isnan_f32(x), select(finite, infinity_f32(), less_f32(88.72283, x)));
}

fn expm1_f32(x: f32) -> f32 {
    let tail = 1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720 + x * (1.0 / 5040 + x / 40320)));
    return select(exp_f32(x) - 1.0, x * (1.0 + x * (0.5 + x * (1.0 / 6 + x * tail))), less_f32(abs_f32(x), 0.5));
}

// Returns 2 * atanh(s) from its series, which is accurate for |s| up to 0.21.
fn twice_atanh(s: f32) -> f32 {
    let z = s * s;
    return 2.0 * s * (1.0 + z * (1.0 / 3 + z * (1.0 / 5 + z * (1.0 / 7 + z / 9))));
}

// Splits a positive x into `mantissa * 2^exponent` with a mantissa near 1, and returns (exponent, log(mantissa)).
fn log_parts(x: f32) -> vec2f {
    let is_subnormal = abs_bits(x) < 0x800000u;
    // The bits of a subnormal number, read as an integer, are the number times 2^149.
    let bits = bitcast<i32>(select(x, f32(abs_bits(x)), is_subnormal));
    let exponent = (bits - 0x3F3504F3) >> 23u;  // These are the bits of sqrt(1 / 2), the least mantissa.
    let mantissa = bitcast<f32>(bits - (exponent << 23u));
    return vec2f(f32(exponent - 149 * i32(is_subnormal)), twice_atanh((mantissa - 1.0) / (mantissa + 1.0)));
}

// Returns the logarithm of x in the base in which 2 and e have the given logarithms.
fn scaled_log(x: f32, log_of_2: f32, log_of_e: f32) -> f32 {
    let special = select(nan_if(sign_bit(x) != 0u, x), negative_f32(infinity_f32()), abs_bits(x) == 0u);
    return select(special, dot(log_parts(x), vec2f(log_of_2, log_of_e)), isfinite_f32(x) && order_key_f32(x) > 0);
}

fn log_f32(x: f32) -> f32 { return scaled_log(x, 0.6931471805599453, 1.0); }
fn log2_f32(x: f32) -> f32 { return scaled_log(x, 1.0, 1.4426950408889634); }
fn log10_f32(x: f32) -> f32 { return scaled_log(x, 0.3010299956639812, 0.4342944819032518); }

fn log1p_f32(x: f32) -> f32 {
    let small = select(twice_atanh(x / (2.0 + x)), x, less_f32(abs_f32(x), 1e-10));
    return select(log_f32(1.0 + x), small, less_f32(abs_f32(x), 0.3));
}

fn pow_f32(x: f32, y: f32) -> f32 {
    let magnitude = abs_f32(x);
    if abs_bits(y) == 0u || equal_f32(x, 1.0) || (equal_f32(magnitude, 1.0) && isinf_f32(y)) {
        return 1.0;
    }
    let is_integer = equal_f32(trunc_f32(y), y);
    var power = exp_f32(y * log_f32(magnitude));
    if is_integer && less_f32(abs_f32(y), 17.0) {  // Repeated squaring makes small integer powers exact.
        var base = select(magnitude, 1.0 / magnitude, sign_bit(y) != 0u);
        power = 1.0;
        for (var n = u32(abs(y)); n > 0u; n >>= 1u) {
            power = select(power, power * base, (n & 1u) == 1u);
            base *= base;
        }
    }
    let is_odd = is_integer && !equal_f32(trunc_f32(0.5 * y), 0.5 * y);
    let is_nan = isnan_f32(x) || isnan_f32(y) || (less_f32(x, 0.0) && isfinite_f32(x) && !is_integer);
    return nan_if(is_nan, select(power, copysign_f32(power, x), is_odd));
}

fn hypot_f32(x: f32, y: f32) -> f32 {
    let large = from_bits(max(abs_bits(x), abs_bits(y)));
    let ratio = from_bits(min(abs_bits(x), abs_bits(y))) / large;
    let length = select(large, large * sqrt(1.0 + ratio * ratio), isfinite_f32(large) && abs_bits(large) > 0u);
    return select(length, infinity_f32(), isinf_f32(x) || isinf_f32(y));
}

// Hyperbolic functions

fn half_exp(x: f32) -> f32 { return exp_f32(x - 0.6931471805599453); }
fn cosh_f32(x: f32) -> f32 { return half_exp(x) + half_exp(negative_f32(x)); }

fn sinh_f32(x: f32) -> f32 {
    let magnitude = abs_f32(x);
    let moderate = 0.5 * (expm1_f32(magnitude) - expm1_f32(-magnitude));
    return copysign_f32(select(half_exp(magnitude), moderate, less_f32(magnitude, 10.0)), x);
}

fn tanh_f32(x: f32) -> f32 {
    let exp_minus_1 = expm1_f32(2.0 * abs_f32(x));
    let magnitude = select(1.0, exp_minus_1 / (exp_minus_1 + 2.0), less_f32(abs_f32(x), 10.0));
    return nan_if(isnan_f32(x), copysign_f32(magnitude, x));
}

fn log_of_twice(x: f32) -> f32 { return log_f32(x) + 0.6931471805599453; }

fn asinh_f32(x: f32) -> f32 {
    let magnitude = abs_f32(x);
    let moderate = log1p_f32(magnitude + magnitude * magnitude / (1.0 + sqrt(1.0 + magnitude * magnitude)));
    return copysign_f32(select(log_of_twice(magnitude), moderate, less_f32(magnitude, 1e9)), x);
}

fn acosh_f32(x: f32) -> f32 {
    let x_minus_1 = x - 1.0;
    let moderate = log1p_f32(x_minus_1 + sqrt(x_minus_1 * (x + 1.0)));
    return nan_if(less_f32(x, 1.0), select(log_of_twice(x), moderate, less_f32(x, 1e9)));
}

fn atanh_f32(x: f32) -> f32 { return 0.5 * (log1p_f32(x) - log1p_f32(negative_f32(x))); }

// Trigonometry

// Returns sin(|x| + quarter_turns * pi / 2). An angle above pi / 4 is reduced by Payne and Hanek's method: the
// significand is multiplied by only those bits of 2 / pi that affect the result.
fn shifted_sine(x: f32, quarter_turns: u32) -> f32 {
    var angle = abs_f32(x);
    var quadrant = quarter_turns;
    if abs_bits(x) > 0x3F490FDBu {
        var two_over_pi = array(
            0u, 0xA2F9836Eu, 0x4E441529u, 0xFC2757D1u, 0xF534DDC0u, 0xDB629599u, 0x3C439041u, 0xFE5163ABu,
        );
        // Earlier bits of 2 / pi would add only whole turns to the angle.
        let start = u32(min(exponent_field(x), 254) - 120);
        let word = start >> 5u;
        let significand = significand_of(x);
        let high = shift_left(vec2u(two_over_pi[word + 1u], two_over_pi[word]), start & 31u).y;
        let middle = shift_left(vec2u(two_over_pi[word + 2u], two_over_pi[word + 1u]), start & 31u).y;
        let low = shift_left(vec2u(two_over_pi[word + 3u], two_over_pi[word + 2u]), start & 31u).y;
        let carry = widen_unsigned(widening_multiply(low, significand).y);
        // This counts quarter turns in fixed point, with 2 integer bits and 62 fraction bits.
        let turns = add_u64(multiply_u64(vec2u(middle, high), widen_unsigned(significand)), carry);
        let nearest = (turns.y + (1u << 29u)) >> 30u;
        quadrant += nearest;
        // The factor is (pi / 2) / 2^62.
        angle = i64_to_f32(turns - vec2u(0u, nearest << 30u)) * (1.5707963267948966 / 4611686018427387904.0);
    }
    let z = angle * angle;
    let sine = angle * (1.0 - z * (1.0 / 6 - z * (1.0 / 120 - z * (1.0 / 5040 - z / 362880))));
    let cosine = 1.0 - z * (0.5 - z * (1.0 / 24 - z * (1.0 / 720 - z * (1.0 / 40320 - z / 3628800))));
    let result = select(sine, cosine, (quadrant & 1u) == 1u);
    return nan_if(!isfinite_f32(x), from_bits(bitcast<u32>(result) ^ ((quadrant & 2u) << 30u)));
}

fn sin_f32(x: f32) -> f32 { return from_bits(bitcast<u32>(shifted_sine(x, 0u)) ^ sign_bit(x)); }
fn cos_f32(x: f32) -> f32 { return shifted_sine(x, 1u); }
fn tan_f32(x: f32) -> f32 { return sin_f32(x) / cos_f32(x); }

fn atan2_f32(y: f32, x: f32) -> f32 {
    let large = max(abs_bits(x), abs_bits(y));
    let small = min(abs_bits(x), abs_bits(y));
    let ratio = select(from_bits(small) / from_bits(large), f32(large > 0u), large == small);
    // Above tan(pi / 8), the angle is measured from pi / 4, which keeps the series short.
    let is_steep = ratio > 0.41421356;
    let s = select(ratio, (ratio - 1.0) / (ratio + 1.0), is_steep);
    let z = s * s;
    let tail = 1.0 / 9 - z * (1.0 / 11 - z * (1.0 / 13 - z * (1.0 / 15 - z / 17)));
    var angle = s * (1.0 - z * (1.0 / 3 - z * (1.0 / 5 - z * (1.0 / 7 - z * tail))));
    angle = select(angle, angle + 0.7853981633974483, is_steep);
    angle = select(angle, 1.5707963267948966 - angle, abs_bits(y) > abs_bits(x));
    angle = select(angle, 3.141592653589793 - angle, sign_bit(x) != 0u);
    return nan_if(large > 0x7F800000u, copysign_f32(angle, y));
}

fn sqrt_one_minus_square(x: f32) -> f32 { return sqrt_f32((1.0 - x) * (1.0 + x)); }
fn atan_f32(x: f32) -> f32 { return atan2_f32(x, 1.0); }
fn asin_f32(x: f32) -> f32 { return atan2_f32(x, sqrt_one_minus_square(x)); }
fn acos_f32(x: f32) -> f32 { return atan2_f32(sqrt_one_minus_square(x), x); }
