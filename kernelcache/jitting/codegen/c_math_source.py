"""The C of the CPU's own math functions, with their constants. `c_math` fills the constants in.

They have no table and almost no branch, so that the compiler vectorizes the loops that call them. docs/jit.md
gives their error bounds, and tools/math_errors.py measures them.

$ is a type's suffix, in a function's name and in a literal. Adding ROUNDER to a small number rounds it to a whole one,
which its last bits then spell. A pair such as `s` and `s_low` holds one number to twice the precision.
"""

# The text of each word in capitals, by suffix.
WORDS = {
    "f": {
        "REAL": "float", "BITS": "unsigned int", "FRACTION": "23", "BIAS": "127",
        "ROUNDER": "0x1.8p23f", "SMALLEST": "0x1p-126f",
        # The first part of ln 2 is so short that its product with any exponent is exact.
        "LN2_HIGH": "0x1.62e4p-1f", "LN2_LOW": "1.4286068e-06f",
        # Below the first exp is 0, and above the second it is infinite.
        "EXP_LOWEST": "-104.0f", "EXP_HIGHEST": "89.0f",
        # Pi / 2 is the first less the other two, which is exact enough for any angle below the limit.
        "RIGHT_HIGH": "1.5707964f", "RIGHT_MIDDLE": "4.371139e-08f", "RIGHT_LOW": "1.7151245e-15f",
        "ANGLE_LIMIT": "0x1p17f",
    },
    "": {
        "REAL": "double", "BITS": "unsigned long long", "FRACTION": "52", "BIAS": "1023",
        "ROUNDER": "0x1.8p52", "SMALLEST": "0x1p-1022",
        "LN2_HIGH": "0x1.62e42fefa2p-1", "LN2_LOW": "7.371002565167799e-13",
        # Within the third of 0, exp is normal.
        "EXP_LOWEST": "-746.0", "EXP_HIGHEST": "710.0", "EXP_NORMAL": "708.0",
        "RIGHT_HIGH": "1.5707963267948966", "RIGHT_MIDDLE": "(-6.123233995736766e-17)",
        "RIGHT_LOW": "1.4973849048591698e-33", "ANGLE_LIMIT": "0x1p36",
        # 2/3 in two parts.
        "THIRDS_HIGH": "0.6666666666666666", "THIRDS_LOW": "3.700743415417188e-17",
    },
}  # fmt: skip

# Minimax fits, the lowest power first, by name and suffix. The C calls one as NAME$(variable).
POLYNOMIALS = {
    # (expm1(r) - r) / r^2 for |r| <= ln(2) / 2.
    "EXPM1f": (0.49999997, 0.16666543, 0.0416672, 0.008366581, 0.0013882496),
    "EXPM1": (0.5000000000000006, 0.16666666666666588, 0.041666666666576084, 0.008333333333389727,
              0.0013888888931801009, 0.0001984126971898968, 2.4801504973731685e-05, 2.7557407183102295e-06,
              2.7626162909303635e-07, 2.50540173699922e-08),
    # (2 atanh(s) / s - 2) / s^2 in s^2, for |s| <= 0.172; then what follows its first term, over s^2.
    "ATANHf": (0.66666776, 0.39977494, 0.29873094),
    "ATANH": (0.6666666666666735, 0.39999999999411046, 0.2857142874327186, 0.2222219847516648, 0.18183569777848052,
              0.15313902361724682, 0.1479751586813412),
    "ATANH_TAIL": (0.4000000000000226, 0.28571428570097424, 0.22222222520316542, 0.18181784331819706,
                   0.15386758995903033, 0.13256778117662849, 0.13196704271676293),
    # (sin(r) / r - 1) / r^2 and (cos(r) - 1) / r^2 in r^2, for |r| a little past pi / 4.
    "SINEf": (-0.16666654, 0.00833209, -0.0001950524),
    "SINE": (-0.16666666666666632, 0.008333333333322342, -0.00019841269829746968, 2.7557313669908013e-06,
             -2.5050754537703713e-08, 1.5896581138819616e-10),
    "COSINEf": (-0.5, 0.04166662, -0.0013886602, 2.4375147e-05),
    "COSINE": (-0.5, 0.041666666666666484, -0.001388888888886372, 2.480158728490927e-05, -2.7557313312469146e-07,
               2.0875605149662735e-09, -1.1354343747673614e-11),
    # erf(x) / x - 1 in x^2 for |x| <= 1, and log(erfc(x)) in x - 1 for x from 1 to 4, where erf rounds to 1.
    "ERF_NEARf": (0.12837917, -0.37612626, 0.112836, -0.026854444, 0.0051895347, -0.00080208364, 7.8891026e-05),
    "ERF_FARf": (-1.8496056, -2.6389627, -0.8431671, -0.041304123, 0.009567074, -0.0016028559, 0.00013316331),
}  # fmt: skip

FUNCTIONS = {
    "bits$": """typedef union { REAL value; BITS bits; } kc_both$;
KC_INLINE BITS kc_bits$(REAL value) { return (kc_both$){ .value = value }.bits; }
KC_INLINE REAL kc_real$(BITS bits) { return (kc_both$){ .bits = bits }.value; }
KC_INLINE REAL kc_power_of_two$(BITS exponent) { return kc_real$((exponent + BIAS) << FRACTION); }
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define kc_fma$ __builtin_fma$
#else
#define kc_fma$(a, b, c) ((a) * (b) + (c))
#endif""",
    "reduced$": """/* Finds n such that exp(x) is 2^n (1 + the result). */
KC_INLINE REAL kc_reduced$(REAL x, REAL* rounded) {
  *rounded = kc_fma$(x, 1.4426950408889634$, ROUNDER);
  const REAL n = *rounded - ROUNDER, r = kc_fma$(n, -LN2_LOW, kc_fma$(n, -LN2_HIGH, x));
  return kc_fma$(r * r, EXPM1$(r), r);
}""",
    "exp$": """KC_INLINE REAL kc_exp$(REAL x) {
  REAL rounded;
  const REAL capped = x > EXP_HIGHEST ? EXP_HIGHEST : x, rest = kc_reduced$(capped, &rounded);
  /* Two factors reach the subnormals and the largest numbers with one rounding. */
  const BITS half = kc_bits$(kc_fma$(capped, 0.72$, ROUNDER));
  const REAL scaled = (1 + rest) * kc_power_of_two$(half) * kc_power_of_two$(kc_bits$(rounded) - half);
  return x < EXP_LOWEST ? 0 : scaled;
}""",
    "tanh$": """KC_INLINE REAL kc_tanh$(REAL x) {
  REAL rounded;
  const REAL twice = 2 * __builtin_fabs$(x), rest = kc_reduced$(twice, &rounded);
  const REAL scale = kc_power_of_two$(kc_bits$(rounded)), grown = kc_fma$(scale, rest, scale - 1);
  return __builtin_copysign$(twice > 40 ? 1 : grown / (grown + 2), x);
}""",
    "parted$": """/* Finds n such that exp(x + x_low) is 2^n (1 + *exact + the result). */
KC_INLINE REAL kc_parted$(REAL x, REAL x_low, REAL* rounded, REAL* exact) {
  *rounded = kc_fma$(x, 1.4426950408889634$, ROUNDER);
  const REAL n = *rounded - ROUNDER, low = kc_fma$(n, -LN2_LOW, x_low);
  *exact = kc_fma$(n, -LN2_HIGH, x);
  const REAL r = *exact + low;
  return kc_fma$(r * r, EXPM1$(r), low);
}""",
    "expm1$": """KC_INLINE REAL kc_expm1$(REAL x) {
  REAL rounded, exact;
  const REAL capped = x > EXP_HIGHEST ? EXP_HIGHEST : x, rest = kc_parted$(capped, 0, &rounded, &exact);
  /* Half of the result, since 2^n may overflow where the result does not. */
  const REAL scale = kc_power_of_two$(kc_bits$(rounded) - 1);
  const REAL half = kc_fma$(scale, rest, kc_fma$(scale, exact, scale - 0.5$));
  return __builtin_fabs$(x) < 0x1p-60$ ? x : x < -40 ? -1 : 2 * half;
}""",
    "split$": """/* Finds n such that a normal x is 2^n (1 + the result), with 1 + the result from 0.71 to 1.41. */
KC_INLINE REAL kc_split$(REAL x, REAL* n) {
  const BITS root = kc_bits$(0.7071067811865476$), one = (BITS)BIAS << FRACTION;
  const BITS moved = kc_bits$(x) + (one - root);
  *n = kc_real$(kc_bits$(ROUNDER) + (moved >> FRACTION)) - (ROUNDER + BIAS);
  return kc_real$((moved & (((BITS)1 << FRACTION) - 1)) + root) - 1;
}""",
    "log$": """KC_INLINE REAL kc_log_plus$(REAL x, REAL small) {
  REAL exponent;
  const REAL f = kc_split$(x < SMALLEST ? x * 0x1p60$ : x, &exponent), s = f / (2 + f), z = s * s;
  const REAL n = x < SMALLEST ? exponent - 60 : exponent;
  const REAL result = kc_fma$(n, LN2_HIGH, f + kc_fma$(s, kc_fma$(z, ATANH$(z), -f), kc_fma$(n, LN2_LOW, small)));
  const REAL special = x == 0 ? -KC_INFINITY : x < 0 ? __builtin_nanf("") : x;
  return ((x > 0) & (x < KC_INFINITY)) ? result : special;
}
KC_INLINE REAL kc_log$(REAL x) { return kc_log_plus$(x, 0); }""",
    "log1p$": """KC_INLINE REAL kc_log1p$(REAL x) {
  const REAL sum = 1 + x, result = kc_log_plus$(sum, (x - (sum - 1)) / sum);
  return x == 0 ? x : result;
}""",
    "raised$": """/* x^y, or NaN unless x is positive, and both it and the result are normal numbers. */
KC_INLINE REAL kc_raised$(REAL x, REAL y) {
  /* ln x is n ln 2 + 2 s + 2/3 s^3 + ..., to 12 more bits than the type has, since y magnifies its error. */
  REAL n, rounded, exact;
  const REAL f = kc_split$(x, &n), d = 2 + f, inverse = 1 / d;
  const REAL s = f * inverse, s_low = kc_fma$(-s, (2 - d) + f, kc_fma$(-s, d, f)) * inverse;
  const REAL z = s * s, cube = s * z, cube_low = kc_fma$(s, kc_fma$(s, s, -z), kc_fma$(s, z, -cube));
  const REAL term = cube * THIRDS_HIGH, term_low = kc_fma$(cube_low, THIRDS_HIGH, kc_fma$(cube, THIRDS_HIGH, -term));
  const REAL rest = kc_fma$(2 * s_low, kc_fma$(z, z + 1, 1), kc_fma$(n, LN2_LOW, term_low));
  const REAL tail = kc_fma$(cube, kc_fma$(z, ATANH_TAIL$(z), THIRDS_LOW), rest);
  const REAL first = n * LN2_HIGH, second = first + 2 * s, third = second + term;
  const REAL lost = ((first - second) + 2 * s) + ((second - third) + term) + tail;
  const REAL ln = third + lost, ln_low = (third - ln) + lost;
  const REAL t = y * ln, small = kc_parted$(t, kc_fma$(y, ln_low, kc_fma$(y, ln, -t)), &rounded, &exact);
  const REAL sum = 1 + exact, power = (sum + (((1 - sum) + exact) + small)) * kc_power_of_two$(kc_bits$(rounded));
  return ((x >= SMALLEST) & (x < KC_INFINITY) & (__builtin_fabs$(t) < EXP_NORMAL)) ? power : __builtin_nanf("");
}""",
    "turned$": """/* The sine of x plus `turns` right angles, or NaN if x is too large. The cosine is one turn. */
KC_INLINE REAL kc_turned$(REAL x, int turns) {
  const REAL size = __builtin_fabs$(x), rounded = kc_fma$(size, 0.6366197723675814$, ROUNDER), n = rounded - ROUNDER;
  const REAL near = kc_fma$(n, -RIGHT_HIGH, size), middle = n * RIGHT_MIDDLE, r = near + middle, z = r * r;
  const REAL r_low = ((near - r) + middle) + kc_fma$(n, RIGHT_LOW, kc_fma$(n, RIGHT_MIDDLE, -middle));
  const REAL sine = r + kc_fma$(r * z, SINE$(z), r_low), cosine = 1 + kc_fma$(z, COSINE$(z), -r * r_low);
  const BITS quadrant = kc_bits$(rounded) + turns, sign = kc_bits$(-0.0$);
  const BITS flipped = (quadrant << (8 * sizeof(BITS) - 2)) ^ (turns ? 0 : kc_bits$(x));
  const REAL result = kc_real$(kc_bits$(quadrant & 1 ? cosine : sine) ^ (flipped & sign));
  return size < ANGLE_LIMIT ? result : __builtin_nanf("");
}""",
    "erff": """KC_INLINE float kc_erff(float x) {
  const float size = __builtin_fabsf(x), z = x * x, t = size - 1;
  const float near = kc_fmaf(size, ERF_NEARf(z), size), far = 1 - kc_expf(ERF_FARf(t));
  return __builtin_copysignf(size < 1 ? near : size > 4 ? 1 : far, x);
}""",
}

# The functions that a loop calls a vector at a time, with their parameters and their value. Where that is NaN, the C
# library takes over. Inlined, that branch would keep the loop from being vectorized. The float32 power is
# that of `c_math_power`.
CALLED = {"sin": ("x", "kc_turned$(x, 0)"), "cos": ("x", "kc_turned$(x, 1)"), "pow": ("xy", "kc_raised$(x, y)")}

# The definitions that must come before each.
NEEDS = {
    **dict.fromkeys(("reduced$", "parted$", "split$", "turned$"), ("bits$",)),
    **dict.fromkeys(("exp$", "tanh$"), ("reduced$",)),
    **dict.fromkeys(("sin$", "cos$"), ("turned$",)),
    "expm1$": ("parted$",),
    "log$": ("split$",),
    "log1p$": ("log$",),
    "raised$": ("split$", "parted$"),
    "pow$": ("raised$",),
    "powf": ("bitsf",),
    "erff": ("expf",),
}
