"""Builds formulas, runs them, and gives each operator's value by stock PyTorch in float64."""

import random

import torch
import torch.nn.functional as F

from wholebatch._kernels.formula import ACTIVATION, CHANNEL, GATE, MOMENTS, NUMBER, OPERATORS, Formula, Term

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
NUMBERS = {"eps": 1e-3, "threshold": 0.5, "min_val": -0.75, "max_val": 2.5, "negative_slope": 0.1}
BINARY = ["add", "sub", "mul", "div"]

aten = torch.ops.aten


class Builder:
    """A formula, term by term, with random values for what its kernel is given."""

    def __init__(self, shape=(2, 2), planar=True, device=DEVICE):
        self.shape, self.planar, self.device = shape, planar, device
        self.terms, self.sums, self.values = [], [], {None: None}

    def laid_out(self, x):
        return x.contiguous() if self.planar else x.movedim(1, -1).contiguous().movedim(-1, 1)

    def given(self, kind, value):
        self.values[len(self.terms)] = value
        self.terms.append(Term(kind) if kind == NUMBER else Term(kind, (), value.dtype))
        return len(self.terms) - 1

    def activation(self, dtype, values=None):
        values = torch.randn(self.shape) * 3 + 0.5 if values is None else values
        return self.given(ACTIVATION, self.laid_out(values.to(self.device, dtype)))

    def gate(self, dtype, strides=None):
        n, c, *rest = self.shape
        values = (torch.rand(3 * n * c) + 0.5).to(self.device, dtype)
        return self.given(GATE, values.as_strided(self.shape, (*(strides or (c, 1)), *[0] * len(rest))))

    def channel(self, dtype=torch.float32):
        return self.given(CHANNEL, (torch.rand(self.shape[1]) + 0.5).to(self.device, dtype))

    def moments(self, dtype=torch.float64):
        values = torch.rand(3, self.shape[1], dtype=dtype) + 0.5
        values[0] = 7  # few, so that Bessel's correction shows
        return self.given(MOMENTS, values.to(self.device))

    def inputs(self, arguments, tensor, known):
        """A term for each argument: the one in `known`, or a new one. `tensor` makes those that are activations."""
        makers = {"moments": self.moments} | dict.fromkeys(("weight", "bias", "sum_dy", "sum_dy_xhat"), self.channel)
        makers |= {name: lambda value=value: self.given(NUMBER, value) for name, value in NUMBERS.items()}
        names = [name.strip("[]") for name in arguments.split()]
        return tuple(known[name] if name in known else makers.get(name, tensor)() for name in names)

    def apply(self, name, dtype, tensor=None, /, **known):
        inputs = self.inputs(OPERATORS[name], tensor or (lambda: self.activation(dtype)), known)
        self.terms.append(Term(name, inputs, dtype))
        return len(self.terms) - 1

    def sum_moments(self, x):
        self.sums.append(Term("moments", (x,)))

    def sum_gradients(self, dy, x, **known):
        self.sums.append(Term("gradient_sums", (dy, x, *self.inputs("moments eps", None, known))))

    def formula(self, *stored):
        return Formula(tuple(self.terms), stored, tuple(self.sums))

    def computed(self):
        return [index for index, term in enumerate(self.terms) if term.inputs]

    def of_kinds(self, *kinds):
        return [self.values[index] for index, term in enumerate(self.terms) if term.name in kinds]

    def run(self, fused, stored, microbatch=None):
        """The stored terms by their numbers, and the sums."""
        microbatch = microbatch or self.shape[0]
        kernel = fused.prepare(self.formula(*stored), (microbatch, *self.shape[1:]), self.planar, self.device)
        blank = self.laid_out(torch.full(self.shape, 12345.0, device=self.device))
        results = [blank.to(self.terms[index].dtype, copy=True) for index in stored]
        run = kernel.start(self.of_kinds(CHANNEL, MOMENTS, NUMBER))
        for tensors in zip(*(x.split(microbatch) for x in self.of_kinds(ACTIVATION, GATE) + results), strict=True):
            run(len(tensors[0]), list(tensors))
        return dict(zip(stored, results, strict=True)), run.totals()

    def operands(self, term, found):
        """In float64 on the host, from what was given and the terms that were `found`."""
        operands = []
        for index in term.inputs:
            x = (self.values | found)[index]
            if isinstance(x, torch.Tensor):
                x = x.double().cpu()
                x = _per_channel(x, self.shape) if x.dim() == 1 else x
            operands.append(x)
        return operands


def _per_channel(values, shape):
    return values.view(-1, *[1] * (len(shape) - 2))


def _standardised(x, moments, eps):
    count, mean, variance = moments
    return F.batch_norm(x, mean, variance * (count - 1) / count, eps=eps)


def _normalise(x, moments, eps, weight, bias):
    return _standardised(x, moments, eps) * (1 if weight is None else weight) + (0 if bias is None else bias)


def _input_gradient(dy, x, moments, eps, weight, sum_dy, sum_dy_xhat):
    """The layer's tests hold this formula to autograd, with sums that are those of `dy`."""
    count, _, variance = (_per_channel(row, x.shape) for row in moments)
    gain = (1 if weight is None else weight) / (variance * (count - 1) / count + eps).sqrt()
    return gain * (dy - sum_dy / count - _standardised(x, moments, eps) * sum_dy_xhat / count)


def _moments(x):
    variance, mean = torch.var_mean(x, [0, *range(2, x.dim())])
    return (torch.stack([torch.full_like(mean, x.numel() // len(mean)), mean, variance]),)


def _gradient_sums(dy, x, moments, eps):
    axes = [0, *range(2, x.dim())]
    return dy.sum(axes), (dy * _standardised(x, moments, eps)).sum(axes)


STOCK = {name: getattr(aten, name, None) for name in OPERATORS} | {
    "normalise": _normalise,
    "input_gradient": _input_gradient,
    "cast": lambda x: x,
    "cube": lambda x: x**3,
    "leaky_relu_backward": lambda *operands: aten.leaky_relu_backward(*operands, False),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_tanh_backward": lambda dy, x: aten.gelu_backward(dy, x, approximate="tanh"),
    "moments": _moments,
    "gradient_sums": _gradient_sums,
}


def random_formula(seed, shape, planar):
    choices, builder, tensors = random.Random(seed), Builder(shape, planar), []

    def tensor():
        if not tensors or choices.random() < 0.25:
            tensors.append(builder.activation(choices.choice(DTYPES)))
            return tensors[-1]
        return choices.choice(tensors[-3:])

    for _ in range(choices.randint(3, 7)):
        name, dtype = choices.choice([*OPERATORS, *BINARY, "normalise"]), choices.choice(DTYPES)
        others = [builder.gate, builder.channel, lambda _: builder.given(NUMBER, 0.3)]
        known = {key: None for key in ("weight", "bias") if choices.random() < 0.3}
        if name == "div" or (name in BINARY and choices.random() < 0.6):  # these divisors are far from zero
            known["other"] = choices.choice(others)(choices.choice(DTYPES))
        if name == "cube":  # of a product, it would overflow in float16
            known["self"] = builder.activation(dtype)
        tensors.append(builder.apply(name, dtype, tensor, **known))
    for _ in range(choices.randint(0, 3)):
        builder.sum_moments(tensor()) if choices.random() < 0.5 else builder.sum_gradients(tensor(), tensor())
    return builder
