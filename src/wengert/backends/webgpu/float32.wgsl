// C's math library for float32. A shader may assume that no number is NaN or infinite, so those are found by their
// bits; and the built-in functions need be accurate only in a part of their range, so few of them are used.

// The same number, which a compiler can know nothing of: `unknown` is zero, but only at run time. It would otherwise
// fold x - x and x * 0, drop a division by zero, and reorder sums.
fn hidden(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) + unknown); }
fn add_f32(x: f32, y: f32) -> f32 { return hidden(x + hidden(y)); }
fn subtract_f32(x: f32, y: f32) -> f32 { return hidden(x - hidden(y)); }
fn multiply_f32(x: f32, y: f32) -> f32 { return hidden(x * y); }
fn divide_f32(x: f32, y: f32) -> f32 { return hidden(x / hidden(y)); }

fn number(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn size_bits(x: f32) -> u32 { return bitcast<u32>(x) & 0x7FFFFFFFu; }
fn sign_bit(x: f32) -> u32 { return bitcast<u32>(x) & 0x80000000u; }
fn nan_f32() -> f32 { return number(0x7FC00000u); }
fn infinity_f32() -> f32 { return number(0x7F800000u); }
fn isnan_f32(x: f32) -> bool { return size_bits(x) > 0x7F800000u; }
fn isinf_f32(x: f32) -> bool { return size_bits(x) == 0x7F800000u; }
fn isfinite_f32(x: f32) -> bool { return size_bits(x) < 0x7F800000u; }
fn abs_f32(x: f32) -> f32 { return number(size_bits(x)); }
fn negative_f32(x: f32) -> f32 { return number(bitcast<u32>(x) ^ 0x80000000u); }
fn copysign_f32(x: f32, y: f32) -> f32 { return number(size_bits(x) | sign_bit(y)); }
fn rank_f32(x: f32) -> i32 { return select(i32(size_bits(x)), -i32(size_bits(x)), sign_bit(x) != 0u); }
fn equal_f32(x: f32, y: f32) -> bool { return !isnan_f32(x) && rank_f32(x) == rank_f32(y); }
fn less_f32(x: f32, y: f32) -> bool { return !isnan_f32(x) && !isnan_f32(y) && rank_f32(x) < rank_f32(y); }
fn nan_if(flag: bool, x: f32) -> f32 { return select(x, nan_f32(), flag); }
fn whole(x: f32, near: f32) -> f32 { return select(x, copysign_f32(near, x), size_bits(x) < 0x4B000000u); }
fn floor_f32(x: f32) -> f32 { return whole(x, floor(x)); }
fn ceil_f32(x: f32) -> f32 { return whole(x, ceil(x)); }
fn trunc_f32(x: f32) -> f32 { return whole(x, trunc(x)); }
fn rint_f32(x: f32) -> f32 { return whole(x, round(x)); }
fn sqrt_f32(x: f32) -> f32 { return nan_if(less_f32(x, 0.0), select(x, sqrt(x), isfinite_f32(x))); }

fn nextafter_f32(x: f32, y: f32) -> f32 {
    let rank = rank_f32(x) + select(-1, 1, less_f32(x, y));
    let next = copysign_f32(number(u32(abs(rank))), select(x, y, size_bits(x) == 0u));
    return nan_if(isnan_f32(x) || isnan_f32(y), select(next, y, equal_f32(x, y)));
}

fn digits_of(x: f32) -> u32 { return (size_bits(x) & 0x7FFFFFu) | (u32(size_bits(x) > 0x7FFFFFu) << 23u); }
fn field_of(x: f32) -> i32 { return max(i32(size_bits(x) >> 23u), 1); }

fn fmod_f32(x: f32, y: f32) -> f32 {
    if !isfinite_f32(x) || isnan_f32(y) || size_bits(y) == 0u || size_bits(x) < size_bits(y) {
        return nan_if(!less_f32(abs_f32(x), abs_f32(y)), x);
    }
    var rest = digits_of(x) % digits_of(y);
    for (var gap = field_of(x) - field_of(y); gap > 0; gap -= 8) {
        rest = (rest << u32(min(gap, 8))) % digits_of(y);
    }
    return single(normal(sign_bit(x) >> 31u, field_of(y) - 88, wide(rest)));
}

// Exponentials and logarithms

fn exp_f32(x: f32) -> f32 {
    let finite = select(exp(clamp(x, -110.0, 89.0)), 0.0, less_f32(x, -104.0));
    return nan_if(isnan_f32(x), select(finite, infinity_f32(), less_f32(88.72283, x)));
}

fn expm1_f32(x: f32) -> f32 {
    let tail = 1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720 + x * (1.0 / 5040 + x / 40320)));
    return select(exp_f32(x) - 1.0, x * (1.0 + x * (0.5 + x * (1.0 / 6 + x * tail))), less_f32(abs_f32(x), 0.5));
}

// Of a number up to 0.21.
fn twice_atanh(s: f32) -> f32 {
    let z = s * s;
    return 2.0 * s * (1.0 + z * (1.0 / 3 + z * (1.0 / 5 + z * (1.0 / 7 + z / 9))));
}

// The logarithm of a positive number, as a count of twos and the natural logarithm of what is left.
fn log_parts(x: f32) -> vec2f {
    let is_subnormal = size_bits(x) < 0x800000u;
    let bits = bitcast<i32>(select(x, f32(size_bits(x)), is_subnormal));
    let twos = (bits - 0x3F3504F3) >> 23u;
    let rest = bitcast<f32>(bits - (twos << 23u));
    return vec2f(f32(twos - 149 * i32(is_subnormal)), twice_atanh((rest - 1.0) / (rest + 1.0)));
}

fn scaled_log(x: f32, of_two: f32, of_e: f32) -> f32 {
    let special = select(nan_if(sign_bit(x) != 0u, x), negative_f32(infinity_f32()), size_bits(x) == 0u);
    return select(special, dot(log_parts(x), vec2f(of_two, of_e)), isfinite_f32(x) && rank_f32(x) > 0);
}

fn log_f32(x: f32) -> f32 { return scaled_log(x, 0.6931471805599453, 1.0); }
fn log2_f32(x: f32) -> f32 { return scaled_log(x, 1.0, 1.4426950408889634); }
fn log10_f32(x: f32) -> f32 { return scaled_log(x, 0.3010299956639812, 0.4342944819032518); }

fn log1p_f32(x: f32) -> f32 {
    let small = select(twice_atanh(x / (2.0 + x)), x, less_f32(abs_f32(x), 1e-10));
    return select(log_f32(1.0 + x), small, less_f32(abs_f32(x), 0.3));
}

fn pow_f32(x: f32, y: f32) -> f32 {
    let size = abs_f32(x);
    if size_bits(y) == 0u || equal_f32(x, 1.0) || (equal_f32(size, 1.0) && isinf_f32(y)) {
        return 1.0;
    }
    let is_whole = equal_f32(trunc_f32(y), y);
    var power = exp_f32(y * log_f32(size));
    if is_whole && less_f32(abs_f32(y), 17.0) {  // by squaring, so that small powers are exact
        var base = select(size, 1.0 / size, sign_bit(y) != 0u);
        power = 1.0;
        for (var n = u32(abs(y)); n > 0u; n >>= 1u) {
            power = select(power, power * base, (n & 1u) == 1u);
            base *= base;
        }
    }
    let is_odd = is_whole && !equal_f32(trunc_f32(0.5 * y), 0.5 * y);
    let is_nan = isnan_f32(x) || isnan_f32(y) || (less_f32(x, 0.0) && isfinite_f32(x) && !is_whole);
    return nan_if(is_nan, select(power, copysign_f32(power, x), is_odd));
}

fn hypot_f32(x: f32, y: f32) -> f32 {
    let large = number(max(size_bits(x), size_bits(y)));
    let ratio = number(min(size_bits(x), size_bits(y))) / large;
    let length = select(large, large * sqrt(1.0 + ratio * ratio), isfinite_f32(large) && size_bits(large) > 0u);
    return select(length, infinity_f32(), isinf_f32(x) || isinf_f32(y));
}

// Hyperbolic functions

fn half_exp(x: f32) -> f32 { return exp_f32(x - 0.6931471805599453); }
fn cosh_f32(x: f32) -> f32 { return half_exp(x) + half_exp(negative_f32(x)); }

fn sinh_f32(x: f32) -> f32 {
    let size = abs_f32(x);
    return copysign_f32(select(half_exp(size), 0.5 * (expm1_f32(size) - expm1_f32(-size)), less_f32(size, 10.0)), x);
}

fn tanh_f32(x: f32) -> f32 {
    let grown = expm1_f32(2.0 * abs_f32(x));
    return nan_if(isnan_f32(x), copysign_f32(select(1.0, grown / (grown + 2.0), less_f32(abs_f32(x), 10.0)), x));
}

fn log_of_twice(x: f32) -> f32 { return log_f32(x) + 0.6931471805599453; }

fn asinh_f32(x: f32) -> f32 {
    let size = abs_f32(x);
    let moderate = log1p_f32(size + size * size / (1.0 + sqrt(1.0 + size * size)));
    return copysign_f32(select(log_of_twice(size), moderate, less_f32(size, 1e9)), x);
}

fn acosh_f32(x: f32) -> f32 {
    let above = x - 1.0;
    return nan_if(less_f32(x, 1.0), select(log_of_twice(x), log1p_f32(above + sqrt(above * (x + 1.0))), less_f32(x, 1e9)));
}

fn atanh_f32(x: f32) -> f32 { return 0.5 * (log1p_f32(x) - log1p_f32(negative_f32(x))); }

// Trigonometry

// The sine of `x` plus so many quarter turns. The digits of x are multiplied by those of 2 / pi that matter for them.
fn wave(x: f32, quarters: u32) -> f32 {
    var angle = abs_f32(x);
    var quadrant = quarters;
    if size_bits(x) > 0x3F490FDBu {
        var table = array(0u, 0xA2F9836Eu, 0x4E441529u, 0xFC2757D1u, 0xF534DDC0u, 0xDB629599u, 0x3C439041u, 0xFE5163ABu);
        let start = u32(min(field_of(x), 254) - 120);
        let word = start >> 5u;
        let digits = digits_of(x);
        let high = left(vec2u(table[word + 1u], table[word]), start & 31u).y;
        let middle = left(vec2u(table[word + 2u], table[word + 1u]), start & 31u).y;
        let low = left(vec2u(table[word + 3u], table[word + 2u]), start & 31u).y;
        let turns = add_u64(multiply_u64(vec2u(middle, high), wide(digits)), wide(whole_product(low, digits).y));
        let nearest = (turns.y + (1u << 29u)) >> 30u;
        quadrant += nearest;
        angle = i64_to_f32(turns - vec2u(0u, nearest << 30u)) * (1.5707963267948966 / 4611686018427387904.0);
    }
    let z = angle * angle;
    let sine = angle * (1.0 - z * (1.0 / 6 - z * (1.0 / 120 - z * (1.0 / 5040 - z / 362880))));
    let cosine = 1.0 - z * (0.5 - z * (1.0 / 24 - z * (1.0 / 720 - z * (1.0 / 40320 - z / 3628800))));
    let size = select(sine, cosine, (quadrant & 1u) == 1u);
    return nan_if(!isfinite_f32(x), number(bitcast<u32>(size) ^ ((quadrant & 2u) << 30u)));
}

fn sin_f32(x: f32) -> f32 { return number(bitcast<u32>(wave(x, 0u)) ^ sign_bit(x)); }
fn cos_f32(x: f32) -> f32 { return wave(x, 1u); }
fn tan_f32(x: f32) -> f32 { return sin_f32(x) / cos_f32(x); }

fn atan2_f32(y: f32, x: f32) -> f32 {
    let large = max(size_bits(x), size_bits(y));
    let small = min(size_bits(x), size_bits(y));
    let ratio = select(number(small) / number(large), f32(large > 0u), large == small);
    let is_steep = ratio > 0.41421356;
    let s = select(ratio, (ratio - 1.0) / (ratio + 1.0), is_steep);
    let z = s * s;
    let tail = 1.0 / 9 - z * (1.0 / 11 - z * (1.0 / 13 - z * (1.0 / 15 - z / 17)));
    var angle = s * (1.0 - z * (1.0 / 3 - z * (1.0 / 5 - z * (1.0 / 7 - z * tail))));
    angle = select(angle, angle + 0.7853981633974483, is_steep);
    angle = select(angle, 1.5707963267948966 - angle, size_bits(y) > size_bits(x));
    angle = select(angle, 3.141592653589793 - angle, sign_bit(x) != 0u);
    return nan_if(large > 0x7F800000u, copysign_f32(angle, y));
}

fn other_leg(x: f32) -> f32 { return sqrt_f32((1.0 - x) * (1.0 + x)); }
fn atan_f32(x: f32) -> f32 { return atan2_f32(x, 1.0); }
fn asin_f32(x: f32) -> f32 { return atan2_f32(x, other_leg(x)); }
fn acos_f32(x: f32) -> f32 { return atan2_f32(other_leg(x), x); }
