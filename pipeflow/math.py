"""Elementwise functions of nodes, numbers and arrays. Most turn integers into float32; angles are in radians."""

from pipeflow.graph.deferred import patient
from pipeflow_operators.tensor.arithmetic import atan2, clamp, fpow, rsqrt, where
from pipeflow_operators.tensor.arithmetic import function_of_one as _function
from pipeflow_operators.tensor.arithmetic import maximum as max
from pipeflow_operators.tensor.arithmetic import minimum as min
from pipeflow_operators.tensor.arithmetic import power as pow

abs = _function("abs", "The magnitude, in the same type,")
fabs = _function("fabs", "The magnitude, as a float,")
floor = _function("floor", "The floor, as a float,")
ceil = _function("ceil", "The ceiling, as a float,")
sqrt = _function("sqrt", "The square root")
cbrt = _function("cbrt", "The cube root")
exp = _function("exp", "The exponential")
log = _function("log", "The natural logarithm")
log2 = _function("log2", "The logarithm to base 2")
log10 = _function("log10", "The logarithm to base 10")
sin = _function("sin", "The sine")
cos = _function("cos", "The cosine")
tan = _function("tan", "The tangent")
asin = _function("asin", "The inverse sine")
acos = _function("acos", "The inverse cosine")
atan = _function("atan", "The inverse tangent")
sinh = _function("sinh", "The hyperbolic sine")
cosh = _function("cosh", "The hyperbolic cosine")
tanh = _function("tanh", "The hyperbolic tangent")
asinh = _function("asinh", "The inverse hyperbolic sine")
acosh = _function("acosh", "The inverse hyperbolic cosine")
atanh = _function("atanh", "The inverse hyperbolic tangent")

__all__ = [
    "abs",
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "cbrt",
    "ceil",
    "clamp",
    "cos",
    "cosh",
    "exp",
    "fabs",
    "floor",
    "fpow",
    "log",
    "log2",
    "log10",
    "max",
    "min",
    "pow",
    "rsqrt",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "where",
]

globals().update({name: patient(globals()[name]) for name in __all__})
