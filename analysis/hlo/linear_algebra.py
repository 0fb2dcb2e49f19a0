"""Rules for products, convolutions, factorisations and transforms."""

from collections.abc import Callable
from typing import TypedDict, Unpack

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from analysis.hlo.module import Instruction, Value
from analysis.hlo.opaque import opaque
from analysis.hlo.proto import Message

_PRECISIONS = (lax.Precision.DEFAULT, lax.Precision.HIGH, lax.Precision.HIGHEST)
_ALGORITHMS = {  # By their numbers in XLA's `PrecisionConfig`.
    1: lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32,
    2: lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32_FAST_ACCUM,
    3: lax.DotAlgorithmPreset.F16_F16_F16,
    4: lax.DotAlgorithmPreset.F16_F16_F32,
    5: lax.DotAlgorithmPreset.BF16_BF16_BF16,
    6: lax.DotAlgorithmPreset.BF16_BF16_F32,
    7: lax.DotAlgorithmPreset.BF16_BF16_F32_X3,
    8: lax.DotAlgorithmPreset.BF16_BF16_F32_X6,
    9: lax.DotAlgorithmPreset.TF32_TF32_F32,
    10: lax.DotAlgorithmPreset.TF32_TF32_F32_X3,
    11: lax.DotAlgorithmPreset.F32_F32_F32,
    12: lax.DotAlgorithmPreset.F64_F64_F64,
    13: lax.DotAlgorithmPreset.BF16_BF16_F32_X9,
}
_FFT_TYPES = (lax.FftType.FFT, lax.FftType.IFFT, lax.FftType.RFFT, lax.FftType.IRFFT)
_TRANSPOSE, _ADJOINT = 2, 3


class _Arithmetic(TypedDict):
    precision: lax.PrecisionLike
    preferred_element_type: DTypeLike


def _product(rule: Callable[..., Value], arity: int) -> Callable[..., Value]:
    """Passes a rule its precision. A sparse or scaled product, which has more operands, is opaque,
    and so is one with an algorithm that lax lacks."""

    def with_precision(instruction: Instruction, *operands: Value) -> Value:
        config = instruction.attributes.precision_config
        if len(operands) > arity or (config.algorithm and config.algorithm not in _ALGORITHMS):
            return opaque(instruction, operands)
        precision: lax.PrecisionLike = None
        if config.algorithm:
            precision = _ALGORITHMS[config.algorithm]
        elif any(config.operand_precision):
            left, right = config.operand_precision[:2]
            precision = _PRECISIONS[left], _PRECISIONS[right]
        options = {"precision": precision, "preferred_element_type": instruction.array.dtype}
        return rule(instruction.attributes, *operands, **options)

    return with_precision


def _dot_numbers(numbers: Message) -> lax.DotDimensionNumbers:
    return (
        (numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions),
        (numbers.lhs_batch_dimensions, numbers.rhs_batch_dimensions),
    )


def _dot(attributes: Message, lhs: Value, rhs: Value, **options: Unpack[_Arithmetic]) -> Value:
    return lax.dot_general(lhs, rhs, _dot_numbers(attributes.dot_dimension_numbers), **options)


def _ragged_dot(
    attributes: Message, lhs: Value, rhs: Value, sizes: Value, **options: Unpack[_Arithmetic]
) -> Value:
    numbers = attributes.ragged_dot_dimension_numbers
    ragged = lax.RaggedDotDimensionNumbers(
        _dot_numbers(numbers.dot_dimension_numbers),
        numbers.lhs_ragged_dimensions,
        numbers.rhs_group_dimensions,
    )
    return lax.ragged_dot_general(lhs, rhs, sizes, ragged, **options)


def _convolution(
    attributes: Message, lhs: Value, rhs: Value, **options: Unpack[_Arithmetic]
) -> Value:
    numbers, window = attributes.convolution_dimension_numbers, attributes.window.dimensions
    spatial = numbers.kernel_spatial_dimensions
    if flipped := [axis for axis, w in zip(spatial, window, strict=True) if w.window_reversal]:
        rhs = lax.rev(rhs, flipped)
    if lhs.dtype != rhs.dtype:
        lhs, rhs = (x.astype(options["preferred_element_type"]) for x in (lhs, rhs))
    return lax.conv_general_dilated(
        lhs,
        rhs,
        window_strides=[w.stride for w in window],
        padding=[(w.padding_low, w.padding_high) for w in window],
        lhs_dilation=[w.base_dilation for w in window],
        rhs_dilation=[w.window_dilation for w in window],
        dimension_numbers=lax.ConvDimensionNumbers(
            lhs_spec=(
                numbers.input_batch_dimension,
                numbers.input_feature_dimension,
                *numbers.input_spatial_dimensions,
            ),
            rhs_spec=(
                numbers.kernel_output_feature_dimension,
                numbers.kernel_input_feature_dimension,
                *spatial,
            ),
            out_spec=(
                numbers.output_batch_dimension,
                numbers.output_feature_dimension,
                *numbers.output_spatial_dimensions,
            ),
        ),
        feature_group_count=attributes.feature_group_count or 1,
        batch_group_count=attributes.batch_group_count or 1,
        **options,
    )


def _cholesky(instruction: Instruction, x: Value) -> Value:
    if instruction.attributes.cholesky_options.lower:
        return lax.linalg.cholesky(x, symmetrize_input=False)
    return lax.linalg.cholesky(jnp.matrix_transpose(x), symmetrize_input=False).mT


def _triangular_solve(instruction: Instruction, a: Value, b: Value) -> Value:
    options = instruction.attributes.triangular_solve_options
    return lax.linalg.triangular_solve(
        a,
        b,
        left_side=bool(options.left_side),
        lower=bool(options.lower),
        transpose_a=options.transpose_a in (_TRANSPOSE, _ADJOINT),
        conjugate_a=options.transpose_a == _ADJOINT,
        unit_diagonal=bool(options.unit_diagonal),
    )


def _fft(instruction: Instruction, x: Value) -> Value:
    attributes = instruction.attributes
    return lax.fft(x, _FFT_TYPES[attributes.fft_type], attributes.fft_length)


RULES: dict[str, Callable[..., Value]] = {
    "cholesky": _cholesky,
    "convolution": _product(_convolution, arity=2),
    "dot": _product(_dot, arity=2),
    "fft": _fft,
    "ragged-dot": _product(_ragged_dot, arity=3),
    "triangular-solve": _triangular_solve,
}
