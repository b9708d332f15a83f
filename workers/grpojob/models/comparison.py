"""Numerical comparison of a fast path with its reference path."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from grpojob.models.fast_paths import MismatchError

# The relative error that is always accepted, by compute dtype.
_BASE_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
# Multiple of the reference's own response to input rounding that is accepted in addition.
_NOISE_FACTOR = 4

type Function = Callable[..., Tensor]


def check_close(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> float:
    """Return the relative L2 error of `actual`. Raise MismatchError if it exceeds `tolerance` or is NaN."""
    error = _compute_relative_error(actual, expected)
    if not error <= tolerance:
        raise MismatchError(f"{name} has a relative error of {error:.2g}; the tolerance is {tolerance:.2g}")
    return error


def compare_forward_backward(
    name: str,
    candidate: Function,
    reference: Function,
    inputs: Mapping[str, Tensor],
    dtype: torch.dtype,
    parameters: Mapping[str, Tensor] | None = None,
) -> float:
    """Compare two functions of `inputs`: their outputs, and their gradients for `inputs` and `parameters`.

    Return the largest relative error, or raise MismatchError. No parameter's `.grad` changes.

    No fixed tolerance suits every model: large attention scores and expert routing amplify rounding a hundredfold.
    So the reference also runs on inputs perturbed by one rounding of `dtype`, and each tensor's tolerance grows
    with its response.
    """
    perturbed_inputs = {key: _perturb_tensor(tensor, dtype) for key, tensor in inputs.items()}
    expected = _run_forward_backward(reference, inputs, parameters or {})
    perturbed = _run_forward_backward(reference, perturbed_inputs, parameters or {})
    tolerances = {
        key: _BASE_TOLERANCE[dtype] + _NOISE_FACTOR * _compute_relative_error(perturbed.pop(key), tensor)
        for key, tensor in expected.items()
    }
    actual = _run_forward_backward(candidate, inputs, parameters or {})
    return max(check_close(f"{key} of {name}", actual[key], expected[key], tolerances[key]) for key in expected)


def _run_forward_backward(
    function: Function, inputs: Mapping[str, Tensor], parameters: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return the output, and the gradients under a fixed random output gradient."""
    leaves = {key: tensor.detach().requires_grad_(tensor.requires_grad) for key, tensor in inputs.items()}
    differentiable = {key: tensor for key, tensor in {**leaves, **parameters}.items() if tensor.requires_grad}
    torch.clear_autocast_cache()  # a cast that was cached under no_grad has no gradient
    with torch.enable_grad():
        output = function(*leaves.values())
    results = {"the output": output.detach()}
    if differentiable:
        with torch.autocast(output.device.type, enabled=False):  # as in a training step
            gradients = torch.autograd.grad(
                output, [*differentiable.values()], _sample_normal(output).to(output.dtype), materialize_grads=True
            )
        results |= {f"the {key} gradient": gradient for key, gradient in zip(differentiable, gradients, strict=True)}
    return results


def _perturb_tensor(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    scaled = tensor.detach() * (1 + torch.finfo(dtype).eps / 2 * _sample_normal(tensor, seed=1))
    return scaled.to(tensor.dtype).requires_grad_(tensor.requires_grad)


def _sample_normal(like: Tensor, seed: int = 0) -> Tensor:
    """Draw from a private generator, so that the run's random state does not change."""
    return torch.randn(like.shape, device=like.device, generator=torch.Generator(like.device).manual_seed(seed))


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    scale = expected.float().norm().clamp(min=torch.finfo(torch.float32).tiny)
    return float((actual.float() - expected.float()).norm() / scale)
