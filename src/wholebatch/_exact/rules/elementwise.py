"""Operators that treat each element alone, with broadcasting."""

from wholebatch._exact.graph import Split
from wholebatch._exact.rules.step import RULES, Mixes, Step, batch_first, rule


@rule(
    "_to_copy clone copy detach fill zero zeros_like ones_like empty_like full_like rand_like randn_like randint_like "
    "bernoulli uniform exponential random log_normal cauchy geometric poisson native_dropout where masked_fill "
    "hardswish hardsigmoid hardtanh hardshrink softshrink elu celu gelu silu mish leaky_relu softplus threshold "
    "_prelu_kernel log_sigmoid_forward floor_divide complex polar _conj _neg_view bucketize "
    "fake_quantize_per_tensor_affine_cachemask"
)
def pointwise(step: Step) -> Split:
    return step.common(*(key for key in step.arguments if key != "boundaries"))


RULES["normal"] = RULES["normal_functional"] = pointwise


@rule("mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss")
def _unreduced_loss(step: Step) -> Split:
    if step["reduction"] != 0:
        raise Mixes
    return step.common()


@rule("nll_loss_forward nll_loss2d_forward")
def _unreduced_class_loss(step: Step) -> Split:
    if step["reduction"] != 0 or step["self"].ndim < 2:
        raise Mixes
    return batch_first(step, "self", "target")
