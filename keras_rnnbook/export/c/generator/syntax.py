"""C's words for dtypes, values and element-wise operators. None of them has undefined behaviour."""

from collections.abc import Iterable, Sequence

import numpy as np

from keras_rnnbook.export.c.generator.nodes import UnsupportedError

_COMPARISONS = {
    "Equal": "{0} == {1}",
    "Less": "{0} < {1}",
    "LessOrEqual": "{0} <= {1}",
    "Greater": "{0} > {1}",
    "GreaterOrEqual": "{0} >= {1}",
    "IsNaN": "{0} != {0}",
}
_ANY_DTYPE = _COMPARISONS | {
    "Identity": "{0}",
    "Where": "{0} ? {1} : {2}",
    "Not": "!{0}",
    "And": "{0} & {1}",
    "Or": "{0} | {1}",
    "Xor": "{0} ^ {1}",
}
# In these, `{f}` is the suffix of libm's functions in single precision.
_LIBM_FUNCTIONS = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf", "Exp"),
    *("Expm1", "Floor", "Log", "Sin", "Sinh", "Sqrt", "Tan", "Tanh"),
)
_FLOATS = {name: name.lower() + "{f}({0})" for name in _LIBM_FUNCTIONS} | {
    "Add": "{0} + {1}",
    "Sub": "{0} - {1}",
    "Mul": "{0} * {1}",
    "Div": "{0} / {1}",
    "Neg": "-{0}",
    "Abs": "fabs{f}({0})",
    "Round": "rint{f}({0})",
    "Pow": "pow{f}({0}, {1})",
    "Mod": "fmod{f}({0}, {1})",
    "Sigmoid": "1 / (1 + exp{f}(-{0}))",
    # A NaN in either operand comes through, as in TensorFlow.
    "Max": "(({0} > {1}) | ({0} != {0})) ? {0} : {1}",
    "Min": "(({0} < {1}) | ({0} != {0})) ? {0} : {1}",
}
# A compiler can vectorise these, and not libm's. `helpers.h` defines them.
_FLOAT32 = {"Exp": "rb_exp({0})", "Tanh": "rb_tanh({0})", "Sigmoid": "rb_sigmoid({0})"}
# Signed overflow is undefined, so these compute in `{u}`, an unsigned type, and wrap around.
_INTEGERS = {
    "Add": "({t})(({u}){0} + ({u}){1})",
    "Sub": "({t})(({u}){0} - ({u}){1})",
    "Mul": "({t})(({u}){0} * ({u}){1})",
    "Neg": "({t})(0 - ({u}){0})",
    "Abs": "({t})({0} > 0 ? ({u}){0} : 0 - ({u}){0})",
    "Div": "({t})rb_divide({0}, {1})",
    # For products of quantised values, which cannot overflow. A compiler knows these as they are.
    "WideningMul": "({t}){0} * ({t}){1}",
    "Accumulate": "{0} + {1}",
}

PREDICATES = frozenset(_COMPARISONS)
OPERATORS = frozenset({*_ANY_DTYPE, *_FLOATS})
# The operators that cost many times as much as an addition.
COSTLY_OPERATORS = frozenset({*_LIBM_FUNCTIONS, "Pow", "Mod", "Sigmoid", "Div"})


def c_type(dtype: np.dtype) -> str:
    """Return the C type in which values of a dtype are held."""
    if dtype.kind in "iu":
        return f"{dtype.name}_t"
    types = {"float32": "float", "float64": "double", "bool": "uint8_t"}
    if dtype.name not in types:
        raise UnsupportedError("text" if dtype.kind in "OSU" else f"values in {dtype.name}")
    return types[dtype.name]


def expression(operator: str, operands: Sequence[str], source: np.dtype, dtype: np.dtype) -> str:
    """Return an operator's expression, given the dtypes of its last operand and of its result."""
    if operator == "Cast":
        return _cast(operands[0], source, dtype)
    if source.kind != "f" and operator in ("Max", "Min"):
        is_first = expression("Greater" if operator == "Max" else "Less", operands, source, dtype)
        return f"{is_first} ? {operands[0]} : {operands[1]}"
    if source.kind != "f" and _is_foregone(operator, operands, source):
        return f"((void){operands[0]}, (void){operands[1]}, {int('Equal' in operator)})"
    templates = _ANY_DTYPE | (_FLOATS if source.kind == "f" else _INTEGERS)
    if source == np.float32:
        templates |= _FLOAT32
    if operator not in templates:
        raise UnsupportedError(f"the operator {operator} on {source.name}")
    suffix = "f" if source == np.float32 else ""
    unsigned = "uint64_t" if dtype.itemsize == 8 else "uint32_t"
    return templates[operator].format(*operands, f=suffix, t=c_type(dtype), u=unsigned)


def literals(values: np.ndarray) -> list[str]:
    """Return constants that give exactly these values."""
    values = values.ravel()
    if values.dtype.kind == "f":
        special = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}
        suffix = "f" if values.dtype == np.float32 else ""
        with np.printoptions(legacy=False):  # These are the shortest digits that read back.
            digits = values.astype(str).tolist()
        return [special.get(text) or text + suffix for text in digits]
    # C reads a negative constant as a positive one, which must fit, with a sign before it.
    least = {-(2**31): "INT32_MIN", -(2**63): "INT64_MIN"}
    suffix = "u" if values.dtype.kind == "u" and values.itemsize >= 4 else ""
    return [least.get(value) or f"{value:d}{suffix}" for value in values.tolist()]


def literal(value: np.generic | np.ndarray) -> str:
    """Return one constant, in a form that can stand for any operand."""
    (text,) = literals(np.asarray(value))
    return f"({text})" if text.startswith("-") else text


def neutral_value(operator: str, dtype: np.dtype) -> np.generic:
    """Return the value that a binary operator can combine with any other to no effect."""
    if operator not in ("Max", "Min"):
        return dtype.type(operator in ("Mul", "And"))
    if dtype.kind == "f":
        return dtype.type(np.inf if operator == "Min" else -np.inf)
    return dtype.type(np.iinfo(dtype).max if operator == "Min" else np.iinfo(dtype).min)


def braced(opening: str, body: Iterable[str]) -> list[str]:
    """Return the lines of a compound statement."""
    return [f"{opening} {{".lstrip(), *indented(body), "}"]


def indented(lines: Iterable[str]) -> list[str]:
    """Return the lines one level further in."""
    return [f"  {line}" if line else line for line in lines]


def for_loop(
    variable: str, stop: int, body: Iterable[str], step: int = 1, start: int = 0
) -> list[str]:
    """Return the lines of a loop up to `stop`."""
    advance = f"++{variable}" if step == 1 else f"{variable} += {step}"
    return braced(f"for (ptrdiff_t {variable} = {start}; {variable} < {stop}; {advance})", body)


def linear(offset: int | str, terms: Iterable[tuple[str, int]]) -> str:
    """Return an index: an offset plus some variables, each times its stride."""
    parts = [name if stride == 1 else f"{name} * {stride}" for name, stride in terms if stride]
    return " + ".join([str(offset), *parts] if offset or not parts else parts)


def _is_foregone(operator: str, operands: Sequence[str], dtype: np.dtype) -> bool:
    """Return whether integers compare alike whatever their values, of which compilers warn."""
    if operator not in PREDICATES:
        return False
    low, high = operands if operator in ("Less", "GreaterOrEqual") else operands[::-1]
    if operator == "Equal":
        return low == high
    limits = np.iinfo(dtype)
    least, most = literals(np.array([limits.min, limits.max], dtype))
    return low in (high, most) or high.strip("()") == least


def _cast(operand: str, source: np.dtype, dtype: np.dtype) -> str:
    if dtype.kind == "b":
        return f"{operand} != 0"
    if source.kind != "f" or dtype.kind not in "iu":
        return f"({c_type(dtype)}){operand}"
    # A float outside the range, or a NaN, gives the least integer, as an x86 processor does.
    limits = np.iinfo(dtype)
    low, high = (literal(source.type(limit)) for limit in (limits.min, limits.max + 1))
    is_inside = f"(({operand} >= {low}) & ({operand} < {high}))"
    return f"({c_type(dtype)})({is_inside} ? {operand} : {low})"
