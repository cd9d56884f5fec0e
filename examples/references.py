"""Reference functions for five lists of upstream's test kit. Each is named as its list's op is.

    jaxcube golden references.py:rms_norm --cases ttk_kernel_rms_norm_st.csv -o cases

A function gets the row's inputs in order and its attributes by name. It may compute in a wider
type than the row's, since jaxcube rounds each result to the dtype that the row gives it.
"""

import numpy as np


def softmax_v2(x, *, axes=(-1,), half_to_float=False):
    """`half_to_float` only chooses the result's dtype, which the row gives too."""
    return np.exp(log_softmax_v2(x, axes=axes))


def log_softmax_v2(x, *, axes=(-1,)):
    x, axes = x.astype(np.float64), tuple(axes)
    x -= x.max(axes, keepdims=True)
    return x - np.log(np.exp(x).sum(axes, keepdims=True))


def rms_norm(x, gamma, *, epsilon=1e-6):
    x, axes = x.astype(np.float32), tuple(range(-gamma.ndim, 0))
    rstd = 1 / np.sqrt(np.square(x).mean(axes, keepdims=True) + epsilon)
    return x * rstd * gamma.astype(np.float32), rstd


def add_rms_norm(x1, x2, gamma, *, epsilon=1e-6):
    x = x1.astype(np.float32) + x2.astype(np.float32)
    return *rms_norm(x, gamma, epsilon=epsilon), x


def layer_norm_v3(x, gamma, beta, *, begin_norm_axis=0, begin_params_axis=0, epsilon=1e-5):
    """`begin_params_axis` follows from the shape of `gamma`, which is broadcast."""
    x, axes = x.astype(np.float64), tuple(range(begin_norm_axis % x.ndim, x.ndim))
    mean = x.mean(axes, keepdims=True)
    rstd = 1 / np.sqrt(x.var(axes, keepdims=True) + epsilon)
    return (x - mean) * rstd * gamma.astype(np.float64) + beta.astype(np.float64), mean, rstd
