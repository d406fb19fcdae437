"""Each element-wise primitive as an expression of CUDA C, with NumPy's answers at the edges."""

import numpy as np

from graphdl.backend import dtypes

from ..numpy.kernels import GOLDEN, SCRAMBLE

C_TYPES = {
    dtypes.bool_: "bool",
    dtypes.uint8: "u8",
    dtypes.uint32: "u32",
    dtypes.uint64: "u64",
    dtypes.int32: "i32",
    dtypes.int64: "i64",
    dtypes.float32: "float",
    dtypes.float64: "double",
}

_SCRAMBLE_ROUNDS = " ".join(f"bits = (bits ^ bits >> {shift}) * {factor}ull;" for shift, factor in SCRAMBLE)

ARITHMETIC = f"""
typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int i32;
typedef long long i64;
template <int N> struct Words {{ i64 at[N]; }};

__device__ inline u64 scramble(u64 bits) {{ {_SCRAMBLE_ROUNDS} return bits; }}

// Out of range, C leaves the result open. These give the least integer, as NumPy does on x86.
__device__ inline i32 to_i32(double x) {{ return fabs(x) < 2147483648.0 ? (i32)x : (i32)0x80000000u; }}
__device__ inline i64 to_i64(double x) {{ return fabs(x) < 9223372036854775808.0 ? (i64)x : (i64)(1ull << 63); }}
__device__ inline u64 to_u64(double x) {{
    return x >= 9223372036854775808.0 ? (u64)to_i64(x - 9223372036854775808.0) ^ 1ull << 63 : (u64)to_i64(x);
}}

// The quotient rounds down, and the remainder has the sign of the divisor.
template <class T> __device__ inline T signed_quotient(T a, T b) {{
    if (b == 0 || b == -1) return b ? (T)(0 - (u64)a) : 0;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}}
template <class T> __device__ inline T signed_rest(T a, T b) {{
    if (b == 0 || b == -1) return 0;
    const T rest = a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}}
template <class T> __device__ inline T float_quotient(T a, T b) {{
    if (b == 0) return a / b;
    const T rest = fmod(a, b);
    const T near = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0)), whole = floor(near);
    return near == 0 ? copysign((T)0, a / b) : near - whole > (T)0.5 ? whole + 1 : whole;
}}
template <class T> __device__ inline T float_rest(T a, T b) {{
    const T rest = fmod(a, b);
    return rest == 0 ? copysign((T)0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}}
__device__ inline float round_to_bfloat16(float x) {{
    const u32 bits = __float_as_int(x);
    return __int_as_float(x != x ? 0x7fc00000u : (bits + 0x7fffu + (bits >> 16 & 1)) & 0xffff0000u);
}}
template <class T> __device__ inline T log_add_exp(T a, T b) {{
    return a == b ? a + (T)0.6931471805599453 : (a > b ? a : b) + log1p(exp(-fabs(a - b)));
}}
"""

_ANY = {
    "copy": "{0}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "equal": "{0} == {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "where": "{0} ? {1} : {2}",
}
_FLOAT = _ANY | {
    **{name: name + "({0})" for name in ("floor", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf")},
    **{name: name + "({0})" for name in ("log2", "log10", "lgamma")},
    **{name: name + "({0}, {1})" for name in ("atan2", "copysign", "nextafter")},
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "floor_divide": "float_quotient({0}, {1})",
    "remainder": "float_rest({0}, {1})",
    "pow": "pow({0}, {1})",
    "chain": "{0} == 0 ? 0 : {0} * {1}",
    "logaddexp": "log_add_exp({0}, {1})",
    "negative": "-{0}",
    "abs": "fabs({0})",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}",
    "round_to_bfloat16": "round_to_bfloat16({0})",
    "sigmoid": "1 / (1 + exp(-{0}))",
}
# Integers wrap around, which C promises only for unsigned ones.
_UNSIGNED = _ANY | {
    "add": "(u64){0} + (u64){1}",
    "subtract": "(u64){0} - (u64){1}",
    "multiply": "(u64){0} * (u64){1}",
    "chain": "(u64){0} * (u64){1}",
    "floor_divide": "{1} ? {0} / {1} : 0",
    "remainder": "{1} ? {0} % {1} : 0",
    "bitwise_invert": "~{0}",
    "bitwise_left_shift": "(u64){1} < 8 * sizeof({0}) ? (u64){0} << {1} : 0",
    "bitwise_right_shift": "(u64){1} < 8 * sizeof({0}) ? {0} >> {1} : 0",
    "negative": "0 - (u64){0}",
    "abs": "{0}",
    "sign": "{0} != 0",
    "floor": "{0}",
    "scramble": "scramble({0})",
}
_SIGNED = _UNSIGNED | {
    "floor_divide": "signed_quotient({0}, {1})",
    "remainder": "signed_rest({0}, {1})",
    "bitwise_right_shift": "(u64){1} < 8 * sizeof({0}) ? {0} >> {1} : -({0} < 0)",
    "abs": "{0} < 0 ? 0 - (u64){0} : (u64){0}",
    "sign": "({0} > 0) - ({0} < 0)",
}
_BY_KIND = {"f": _FLOAT, "i": _SIGNED, "u": _UNSIGNED, "b": _UNSIGNED | {"bitwise_invert": "!{0}"}}


def expression(op: str, dtype: np.dtype, operands: list[str], types: list[np.dtype]) -> str:
    """`op` on the variables `operands`, which have the dtypes `types`. The caller casts it to `dtype`."""
    if op == "astype":
        through = {dtypes.uint8: "i32", dtypes.uint32: "i64"}.get(dtype, C_TYPES[dtype])
        return f"to_{through}({operands[0]})" if types[0].kind == "f" and dtype.kind in "iu" else operands[0]
    if op == "uniform":
        precision, name = np.finfo(dtype).nmant + 1, C_TYPES[dtype]
        bits = f"scramble({operands[1]} * {GOLDEN}ull + {operands[0]})"
        return f"({name})({bits} >> {64 - precision}) * ({name}){2.0**-precision!r}"
    plain = _BY_KIND[types[-1].kind][op]
    if op in ("equal", "less", "less_equal") and types[0] != types[1]:
        # int64 against uint64: a negative number is below every unsigned one.
        signed = 0 if types[0].kind == "i" else 1
        unsigned = plain.format(*(f"(u64){x}" for x in operands))
        return f"{operands[signed]} < 0 ? {'true' if op != 'equal' and signed == 0 else 'false'} : {unsigned}"
    return plain.format(*operands)


def from_bits(word: str, dtype: np.dtype) -> str:
    """The number whose bit pattern is in the low end of `word`."""
    if dtype.kind != "f":
        return word
    return f"__int_as_float((i32){word})" if dtype.itemsize == 4 else f"__longlong_as_double({word})"
