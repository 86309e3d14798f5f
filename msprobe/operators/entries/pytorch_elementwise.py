"""PyTorch's operators that work on each element by itself."""

from functools import partial

from msprobe.operators.entries.definition import define, define_each
from msprobe.operators.entry import Family

_one = partial(define, reference="elementwise", is_elementwise=True)
_each = partial(define_each, reference="elementwise", is_elementwise=True)
_activation = partial(_one, reference="activations")
_activations = partial(_each, reference="activations")
_casts = partial(_each, reference="elementwise:to", ignores="other", keeps_infinities=True)

_ARITHMETIC = [
    _one("add", Family.ADD, "input other alpha", also="iadd radd", keeps_infinities=True),
    _one("sub", Family.ADD, "input other alpha", also="isub subtract", keeps_infinities=True),
    _one("rsub", Family.ADD, "input other alpha", keeps_infinities=True),
    _one("lerp", Family.ADD, "input end weight"),
    _one("addcmul", Family.ADD, "input tensor1 tensor2 value", keeps_infinities=True),
    _one("mul", Family.MULTIPLY, "input other", also="imul rmul multiply", keeps_infinities=True),
    *_each("deg2rad rad2deg", Family.MULTIPLY),
    _one(
        "div",
        Family.STEEP,
        "input other rounding_mode",
        also="idiv truediv itruediv true_divide divide",
        keeps_infinities=True,
    ),
    _one("rdiv", Family.STEEP, "other input", reference="elementwise:div", also="rtruediv"),
    _one("addcdiv", Family.STEEP, "input tensor1 tensor2 value"),
    _one("pow", Family.POWER, "input exponent", also="ipow float_power"),
    _one("rpow", Family.POWER, "exponent input", reference="elementwise:pow"),
    _one("square", Family.POWER),
    _one("neg", Family.MOVE, also="negative"),
    _one("abs", Family.KINK, also="absolute"),
    _one("clamp", Family.KINK, "input min max", also="clip"),
    _one("clamp_min", Family.KINK, "input min", reference="elementwise:clamp"),
    _one("clamp_max", Family.KINK, "input max", reference="elementwise:clamp"),
    *_each("maximum minimum fmax fmin copysign", Family.KINK, "input other"),
    _one("nan_to_num", Family.KINK, "input nan posinf neginf"),
]

_FUNCTIONS = [
    *_each("reciprocal sqrt rsqrt log log2 log10 tan", Family.STEEP),
    _one("log1p", Family.STEEP, also="special_log1p"),
    _one("logit", Family.STEEP, "input eps", also="special_logit"),
    _one("xlogy", Family.STEEP, "input other", also="special_xlogy"),
    *(_one(f"a{name}", Family.STEEP, also=f"arc{name}") for name in ("sin", "cos", "cosh", "tanh")),
    _one("atan2", Family.STEEP, "input other", also="arctan2"),
    *define_each("erfinv lgamma digamma angle", Family.STEEP),
    *_each("exp sinh cosh", Family.EXPONENTIAL),
    _one("exp2", Family.EXPONENTIAL, also="special_exp2"),
    _one("expm1", Family.EXPONENTIAL, also="special_expm1"),
    *_each("sin cos", Family.PERIODIC),
    define("polar", Family.PERIODIC, "abs angle"),
    _one("atan", Family.SMOOTH, also="arctan"),
    _one("asinh", Family.SMOOTH, also="arcsinh"),
    _one("erf", Family.SMOOTH, also="special_erf"),
    _one("erfc", Family.SMOOTH, also="special_erfc"),
    *_each("hypot logaddexp", Family.SMOOTH, "input other"),
]

_ACTIVATIONS = [
    _activation("sigmoid", Family.SMOOTH, also="special_expit"),
    *_activations("tanh logsigmoid softsign tanhshrink", Family.SMOOTH),
    _activation("gelu", Family.SMOOTH, "input approximate"),
    *_activations("silu mish selu", Family.SMOOTH, "input inplace"),
    _activation("elu", Family.SMOOTH, "input alpha inplace", orders={"Aten.elu": "input alpha scale input_scale"}),
    _activation("celu", Family.SMOOTH, "input alpha inplace"),
    _activation("softplus", Family.SMOOTH, "input beta threshold"),
    *_activations("relu relu6 hardswish hardsigmoid", Family.KINK, "input inplace"),
    _activation("leaky_relu", Family.KINK, "input negative_slope inplace"),
    _activation("hardtanh", Family.KINK, "input min_val max_val inplace"),
    _activation("threshold", Family.KINK, "input threshold value inplace"),
    _activation("softshrink", Family.KINK, "input lambd"),
    _activation("hardshrink", Family.STEP, "input lambd"),
    define("prelu", Family.KINK, "input weight", weights="weight"),
    _activation("dropout", Family.RANDOM, "input p training inplace", also="native_dropout"),
    *_activations(
        "dropout1d dropout2d dropout3d feature_dropout alpha_dropout feature_alpha_dropout",
        Family.RANDOM,
        "input p training inplace",
        reference="activations:dropout",
    ),
]

_STEPS = [
    _one("eq", Family.STEP, "input other"),
    _one("ne", Family.STEP, "input other", also="not_equal"),
    _one("gt", Family.STEP, "input other", also="greater"),
    _one("ge", Family.STEP, "input other", also="greater_equal"),
    _one("lt", Family.STEP, "input other", also="less"),
    _one("le", Family.STEP, "input other", also="less_equal"),
    define("equal", Family.STEP, "input other", equals="eq"),  # one answer in PyTorch, and `eq` in MindSpore
    _one("isclose", Family.STEP, "input other rtol atol equal_nan"),
    *_each("isnan isinf isfinite isposinf isneginf signbit logical_not floor ceil frac", Family.STEP),
    *_each("logical_and logical_or logical_xor fmod", Family.STEP, "input other"),
    *(
        _one(f"bitwise_{name}", Family.STEP, "input other", also=f"{name} i{name} Tensor.__r{name}__")
        for name in ("and", "or", "xor")
    ),
    _one("bitwise_not", Family.STEP, also="invert"),
    # Without references, since what a shift drops depends on the width of the dtype.
    define("bitwise_left_shift", Family.STEP, "input other", also="lshift ilshift"),
    define("bitwise_right_shift", Family.STEP, "input other", also="rshift irshift"),
    _one("round", Family.STEP, "input decimals"),
    _one("trunc", Family.STEP, also="fix"),
    _one("sign", Family.STEP, also="sgn"),
    _one("floor_divide", Family.STEP, "input other", also="floordiv ifloordiv"),
    _one("rfloordiv", Family.STEP, "other input", reference="elementwise:floor_divide"),
    _one("remainder", Family.STEP, "input other", also="mod imod"),
    _one("rmod", Family.STEP, "other input", reference="elementwise:remainder"),
    *define_each(
        "heaviside isin quantize_per_tensor quantize_per_channel fake_quantize_per_tensor_affine "
        "fake_quantize_per_channel_affine",
        Family.STEP,
        "",
    ),
]

_COPIES = [
    _one("where", Family.MOVE, "condition input other", orders={"Tensor.where": "input condition other"}),
    _one("masked_fill", Family.MOVE, "input mask value"),
    # `to` takes a dtype, a device or a tensor first. Whatever follows is a dtype or a flag.
    *_casts("to", Family.MOVE, "input other dtype non_blocking copy", also="to_copy"),
    *_casts("type type_as", Family.MOVE, "input other non_blocking"),
    *_each("float half bfloat16", Family.MOVE, reference="elementwise:identity", keeps_infinities=True),
    *_each("double clone contiguous cpu positive", Family.MOVE, reference="elementwise:identity"),
    *_each("cuda npu", Family.MOVE, "input device non_blocking", reference="elementwise:identity"),
    *_each("long int", Family.MOVE, reference="elementwise:integer"),
    _one("bool", Family.MOVE),
    *define_each("short char byte cfloat", Family.MOVE),  # the integers among them wrap around
    _one("copy", Family.MOVE, "input src non_blocking", ignores="input"),
    _one("fill", Family.MOVE, "input value", ignores="input"),
    _one("full_like", Family.MOVE, "input fill_value", ignores="input"),
    _one("ones_like", Family.MOVE, ignores="input"),
    *_each("zero zeros_like", Family.MOVE, reference="elementwise:zeros_like", ignores="input"),
]

ENTRIES = [*_ARITHMETIC, *_FUNCTIONS, *_ACTIVATIONS, *_STEPS, *_COPIES]
