// Emulates 64-bit integers, which many adapters lack. Each integer is a `vec2u` of its low and its high word.
// WGSL's `select(a, b, condition)` returns `b` if the condition is true.

fn widen_unsigned(x: u32) -> vec2u { return vec2u(x, 0u); }
fn widen_signed(x: i32) -> vec2u { return vec2u(bitcast<u32>(x), bitcast<u32>(x >> 31u)); }
fn is_zero(x: vec2u) -> bool { return (x.x | x.y) == 0u; }
fn top_bit(x: vec2u) -> u32 { return x.y >> 31u; }
fn leading_zeros(x: vec2u) -> u32 { return select(countLeadingZeros(x.y), 32u + countLeadingZeros(x.x), x.y == 0u); }

fn equal_u64(x: vec2u, y: vec2u) -> bool { return all(x == y); }
fn less_u64(x: vec2u, y: vec2u) -> bool { return x.y < y.y || (x.y == y.y && x.x < y.x); }
fn less_i64(x: vec2u, y: vec2u) -> bool { return less_u64(x ^ vec2u(0u, 1u << 31u), y ^ vec2u(0u, 1u << 31u)); }

fn add_u64(x: vec2u, y: vec2u) -> vec2u { return vec2u(x.x + y.x, x.y + y.y + u32(x.x + y.x < x.x)); }
fn subtract_u64(x: vec2u, y: vec2u) -> vec2u { return vec2u(x.x - y.x, x.y - y.y - u32(x.x < y.x)); }
fn negative_u64(x: vec2u) -> vec2u { return subtract_u64(vec2u(), x); }
fn negate_if(flag: u32, x: vec2u) -> vec2u { return select(x, negative_u64(x), flag == 1u); }
fn abs_u64(x: vec2u) -> vec2u { return x; }
fn abs_i64(x: vec2u) -> vec2u { return negate_if(top_bit(x), x); }

fn widening_multiply(x: u32, y: u32) -> vec2u {
    let low = (x & 0xFFFFu) * (y & 0xFFFFu);
    let middle = (x >> 16u) * (y & 0xFFFFu) + (low >> 16u);
    let other_middle = (x & 0xFFFFu) * (y >> 16u) + (middle & 0xFFFFu);
    return vec2u(x * y, (x >> 16u) * (y >> 16u) + (middle >> 16u) + (other_middle >> 16u));
}

fn multiply_u64(x: vec2u, y: vec2u) -> vec2u { return widening_multiply(x.x, y.x) + vec2u(0u, x.x * y.y + x.y * y.x); }

// In all shifts, n must be less than 64. WGSL cannot shift by 32, so a shift by 32 - k is done in two steps.
fn shift_left(x: vec2u, n: u32) -> vec2u {
    let k = n & 31u;
    return select(vec2u(x.x << k, (x.y << k) | ((x.x >> 1u) >> (31u - k))), vec2u(0u, x.x << k), n > 31u);
}

fn shift_right(x: vec2u, n: u32) -> vec2u {
    let k = n & 31u;
    return select(vec2u((x.x >> k) | ((x.y << 1u) << (31u - k)), x.y >> k), vec2u(x.y >> k, 0u), n > 31u);
}

fn bitwise_left_shift_u64(x: vec2u, n: vec2u) -> vec2u { return shift_left(x, n.x); }
fn bitwise_right_shift_u64(x: vec2u, n: vec2u) -> vec2u { return shift_right(x, n.x); }
fn bitwise_right_shift_i64(x: vec2u, n: vec2u) -> vec2u {
    return select(shift_right(x, n.x), ~shift_right(~x, n.x), top_bit(x) == 1u);
}

// Returns the quotient in `xy` and the remainder in `zw`.
fn long_division(x: vec2u, y: vec2u) -> vec4u {
    if (x.y | y.y) == 0u {
        return vec4u(x.x / y.x, 0u, x.x % y.x, 0u);
    }
    var quotient = x;
    var remainder = vec2u();
    for (var n = 0; n < 64; n++) {
        let overflows = top_bit(remainder) == 1u;
        remainder = shift_left(remainder, 1u) | widen_unsigned(top_bit(quotient));
        let fits = overflows || !less_u64(remainder, y);
        remainder = select(remainder, subtract_u64(remainder, y), fits);
        quotient = shift_left(quotient, 1u) | widen_unsigned(u32(fits));
    }
    return vec4u(quotient, remainder);
}

fn divide_u64(x: vec2u, y: vec2u) -> vec2u { return long_division(x, y).xy; }
fn fmod_u64(x: vec2u, y: vec2u) -> vec2u { return long_division(x, y).zw; }
fn divide_i64(x: vec2u, y: vec2u) -> vec2u { return negate_if(top_bit(x ^ y), divide_u64(abs_i64(x), abs_i64(y))); }
fn fmod_i64(x: vec2u, y: vec2u) -> vec2u { return negate_if(top_bit(x), fmod_u64(abs_i64(x), abs_i64(y))); }
fn fmod_i32(x: i32, y: i32) -> i32 { return x - x / y * y; }
