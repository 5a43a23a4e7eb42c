"""Generates programs from a seed, and runs each on lazy and on eager tensors.

A program is Python source, one step to a line, so a failure prints a script that repeats it.
"""

import copy  # noqa: F401 (the programs use it)
import io
import pickle  # noqa: F401
import warnings
from contextlib import ExitStack
from itertools import cycle
from random import Random

import torch
from support import cut, random, raw_bytes, save, save_shards
from torch import nn

import lazyload
from lazyload import Split
from lazyload.lazy.expressions import expression_of, lazy_tensors, real_of

FLOATS = ["torch.float16", "torch.bfloat16", "torch.float32", "torch.float64"]
INTEGERS = ["torch.uint8", "torch.int16", "torch.int32", "torch.int64"]
TERMS = {
    "sign": "+-*/",
    "operator": ["add", "sub", "mul", "div"],
    "number": ["0", "1", "3", "-2", "300", "0.1", "-0.0", "1e-6", "7e4", "True"],
}
MODES = [""] * 6 + ["with torch.no_grad(): "] * 2 + ["with torch.inference_mode(): "]
RULES = {"rows": Split(0), "columns": Split(1), "glu": Split(0, parts=(1, 1))}

# {x} is an earlier tensor, {y} one of its shape, {v} a new name, and {p} an eager parameter.
VIEWS = """
{x}.narrow({axis}, {start}, {count})
torch.narrow({x}, {axis}, {start}, {count})
{x}[..., {start}::{step}]
{x}[:{step}]
{x}[0]
{x}[...]
{x}[None]
{x}.select({axis}, {start})
{x}.chunk({step} + 1, {axis})[-1]
{x}.split({step}, {axis})[0]
{x}.unbind({axis})[{start}]
{x}.tensor_split(2, {axis})[1]
{x}.t()
{x}.mT
{x}.transpose({axis}, {other_axis})
{x}.movedim({axis}, {other_axis})
{x}.permute({order})
{x}.view({step} + 1, -1)
{x}.view_as({y})
{x}.reshape(-1, 2, {step})
{x}.flatten()
{x}.squeeze()
{x}.expand(2, *{x}.shape)
{x}.diagonal()
{x}.unfold({axis}, 2, {step})
{x}.view({integer})
{x}.view(torch.uint8)
torch.atleast_2d({x})
torch.broadcast_tensors({x}, {y})[0]
"""
ALIASES = """
{x}.detach()
{x}.data
nn.Parameter({x})
nn.Parameter({x}, requires_grad=False)
{x}.to({x}.dtype)
{x}.cpu()
torch.as_tensor({x})
torch.from_numpy({x}.numpy())
nn.functional.dropout({x}, training=False)
"""
COPIES = """
{x}.clone()
{x}.contiguous()
{x}.contiguous(memory_format=torch.channels_last)
{x}.to(memory_format=torch.channels_last)
{x}.half()
{x}.to({float})
{x}.to("cpu", {float}, copy=True)
{x}.type_as({y})
torch.cat([{x}, {y}], {axis})
torch.cat([{x}, {y}, {x}], dim={axis})
torch.concat([{x}, {y}], {axis})
torch.stack([{y}, {x}], {axis})
torch.vstack([{x}, {y}])
torch.zeros_like({x})
torch.zeros({x}.shape, dtype={float}).copy_({x})
{x}.flip({axis})
{x}[[0]]
{x} + {y}
{x} * 3
copy.copy({x})
copy.deepcopy({x})
"""
EDITS = """
{v} = {x}[:, [{start}, 0]]
{v} = {x}.transpose({axis}, {other_axis}).reshape({x}.shape)
{v} = {x}.unflatten({axis}, (-1, 2)).transpose({axis}, {axis} + 1).reshape({x}.shape)
{v} = {x} {sign} {y}
{v} = {x} {sign} {number}
{v} = {number} {sign} {x}
{v} = torch.{operator}({x}, {y})
{v} = torch.{operator}({number}, {x})
{v} = torch.add({x}, {y}, alpha={number})
{v} = {x}.sub({number}, alpha={step})
{v} = torch.rsub({x}, {y}, alpha={number})
{v} = torch.div({x}, {step}, rounding_mode="floor")
{v} = -{x}
{v} = sum([{x}, {y}, {x}]) / 3
{v} = ({x}.float() {sign} {y}).to({float})
{x} {sign}= {y}
{x} {sign}= {number}
{x}.data.{operator}_({y})
"""
STATEMENTS = """
{v}, {v}b = copy.deepcopy([{x}, {y}])
{v}, {v}b = through_a_file([{x}, {y}])
{v} = pickle.loads(pickle.dumps({x}))
{x}.note = {start}
{x}.mul_(2)
{x} += 1
{x}[{start}] = 3
{x}[...] = {y}.clone()
{x}.copy_({y}.clone())
{x}.data.neg_()
{x}.data = {x}.data.clone()
{x}.unsqueeze_(0)
{x}.detach_()
torch.neg({y}.clone(), out={x})
torch._foreach_add_([{x}], 1)
nn.init.constant_({x}, 2)
nn.functional.relu({x}, inplace=True)
"""
# Eager torch crashes at a hook on a view with a stale grad_fn, unless that is read first.
AUTOGRAD = """
{x}.requires_grad_()
{x}.requires_grad = False
{x}.add_({p})
{x}[0].add_({p})
{x}[{start}] = {p}
{v} = {p} * {x}
{v} = {p} * {x}[0]
{v} = {x} * {y}
{v} = Double.apply({x})
{x}.grad_fn; {x}.register_hook(lambda gradient: gradient * 2)
{x}.sum().backward(retain_graph=True)
({x} * {p}).sum().backward()
"""
KINDS = [
    *(["{v} = " + line for line in kind.strip().split("\n")] for kind in (VIEWS, ALIASES, COPIES)),
    *(kind.strip().split("\n") for kind in (STATEMENTS, AUTOGRAD)),
]


class Double(torch.autograd.Function):
    """torch tells no subclass of such a call."""

    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * 2


def through_a_file(value):
    stream = io.BytesIO()
    torch.save(value, stream)
    stream.seek(0)
    return torch.load(stream, weights_only=False)


def write_checkpoints(folder):
    """Each as its tensors, its path and the options that open it."""
    torch.manual_seed(0)
    plain = {
        "matrix": random(6, 8, dtype=torch.float32) * 9,
        "cube": random(4, 6, 2),
        "filters": random(2, 4, 3, 2, dtype=torch.float32),
        "turned": random(8, 6, dtype=torch.bfloat16).t(),
        "sparse": random(12, 24, dtype=torch.float64)[::2, 3:19:2],
        "counts": torch.arange(48).view(6, 8),
    }
    whole = {name: random(12, 8, dtype=torch.float32) for name in RULES}
    shards = [
        {name: cut(whole[name], rank, 2, rule.axis, rule.parts) for name, rule in RULES.items()}
        for rank in range(2)
    ]
    return [
        (plain, save(plain, folder / "a.pt"), {}),
        (whole, save_shards(folder / "b", shards), {"world_size": 1, "rules": RULES}),
    ]


class Run:
    """One side's variables."""

    def __init__(self, tensors):
        self.variables = {**tensors, "p": nn.Parameter(torch.tensor(1.5))}

    def step(self, line):
        """Gives the error, if there is one."""
        try:
            exec(line, globals(), self.variables)
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            return error.with_traceback(None)
        return None


def draw_line(draw, variables, weights):
    names = [name for name in variables if name != "p"]
    name = names[-1] if draw.random() < 0.5 else draw.choice(names)
    x = variables[name]
    axis, other_axis = (draw.randint(-1, max(x.dim() - 1, 0)) for _ in range(2))
    length = x.shape[axis] if x.dim() else 1
    start = draw.randrange(max(length, 1))
    kinds = [*KINDS, EDITS.strip().split("\n")][: len(weights)]
    step = draw.choice(draw.choices(kinds, weights)[0]).format(
        x=name,
        y=draw.choice([other for other in names if variables[other].shape == x.shape]),
        v=f"v{len(variables)}",
        p="p",
        axis=axis,
        other_axis=other_axis,
        start=start,
        count=draw.randint(0, length - start),
        step=draw.randint(1, 3),
        order=draw.sample(range(x.dim()), x.dim()),
        float=draw.choice(FLOATS),
        integer=draw.choice(INTEGERS),
        **{key: draw.choice(own) for key, own in TERMS.items() if len(kinds) > len(KINDS)},
    )
    return draw.choice(MODES) + step


def values_of(tensor):
    """Through a copy, which leaves a lazy tensor lazy."""
    with torch.no_grad():
        return _bytes_of(torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor))


def saved_values_of(tensor):
    """Through its expression, as `save` takes it."""
    expression = expression_of(tensor)
    return values_of(lazy_tensors({"a": expression})["a"] if expression else real_of(tensor))


def draw_copy(draw):
    """Gives what a copy leaves in a larger tensor, of which the target is a strided view."""
    seed = draw.random()

    def copied(tensor):
        own, rank = Random(seed), tensor.dim()
        order, step = own.sample(range(rank), rank), own.randint(1, 2)
        dtype = own.choice([tensor.dtype, torch.float16, torch.bfloat16, torch.float64])
        base = torch.zeros([tensor.shape[axis] * step + 1 for axis in order], dtype=dtype)
        target = base[(slice(1, None, step),) * rank].permute([*map(order.index, range(rank))])
        with torch.no_grad():
            target.copy_(tensor)
        return _bytes_of(base)

    return copied


def _bytes_of(tensor):
    """All NaNs are alike."""
    return raw_bytes(tensor.nan_to_num(0.125, torch.inf, -torch.inf))


def describe(tensor):
    return {
        "shape": tensor.shape,
        "dtype": tensor.dtype,
        "device": tensor.device,
        "requires_grad": tensor.requires_grad,
        "is_inference": tensor.is_inference(),
        "is_parameter": isinstance(tensor, nn.Parameter),
        "note": getattr(tensor, "note", None),
    }


def layout_of(tensor):
    """The stride of an axis with one element means nothing, and nor does an empty tensor's."""
    strides = [stride for n, stride in zip(tensor.shape, tensor.stride()) if n > 1]
    return (strides, tensor.storage_offset()) if tensor.numel() else None


def gradient_of(tensor):
    return None if tensor.grad is None else values_of(tensor.grad)


def compare(lazy, eager, *aspects):
    assert list(lazy.variables) == list(eager.variables)
    for name, expected in eager.variables.items():
        for aspect in aspects:
            found, wanted = aspect(lazy.variables[name]), aspect(expected)
            assert found == wanted, f"{aspect.__name__}({name}) is {found}, and not {wanted}"


def check_program(seed, checkpoints, edits=False):
    """With `edits`, it has arithmetic too, and its two tensors are opened apart."""
    lines = []
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _check(Random(seed), checkpoints, lines, edits)
    except Exception as error:
        raise AssertionError("\n".join([f"Program {seed}: {error!r}", *lines])) from error


def _check(draw, checkpoints, lines, edits):
    def step(line):
        lines.append(line)
        expected, found = eager.step(line), lazy.step(line)
        assert type(found) is type(expected), f"The error is {found!r}, and not {expected!r}"

    tensors, path, options = draw.choice(checkpoints)
    names = draw.sample(sorted(tensors), 2)
    eager = Run({n: tensors[n].clone(memory_format=torch.contiguous_format) for n in names})
    weights = [draw.choice([1, 3, 9]) for _ in KINDS] + ([12] if edits else [])
    with ExitStack() as stack:
        states = [lazyload.lazy_state_dict(path, **options) for _ in range(2 if edits else 1)]
        sources = zip(names, cycle([*map(stack.enter_context, states)]))
        lazy = Run({name: state[name] for name, state in sources})
        for _ in range(draw.randint(1, 12)):
            step(draw_line(draw, eager.variables, weights))
        compare(lazy, eager, describe, layout_of, draw_copy(draw), saved_values_of)
        if draw.random() < 0.7:
            _check_consequences(draw, lazy, eager, step)
            return
        # At the block's end, a parameter that is a slice parts from the whole tensor.
        for name, tensor in list(eager.variables.items()):
            is_whole = (
                tensor.nbytes == tensor.untyped_storage().nbytes() and not tensor.storage_offset()
            )
            if is_whole and not isinstance(tensor, nn.Parameter):
                step(f"del {name}")
    lines.append("# the block ends")
    for name, tensor in eager.variables.items():
        assert type(tensor) is not nn.Parameter or type(lazy.variables[name]) is nn.Parameter
    _check_consequences(draw, lazy, eager, step)


def _check_consequences(draw, lazy, eager, step):
    """Gradients, and then aliasing: a write to each tensor must show in the same others."""
    names = draw.sample(list(eager.variables), len(eager.variables))
    for name in names:
        if eager.variables[name].requires_grad:
            step(f"{name}.sum().backward(retain_graph=True)")
    compare(lazy, eager, describe, gradient_of, values_of)
    for number, name in enumerate(names[:4]):
        step(f"with torch.inference_mode(): {name}.fill_({number + 5})")
        compare(lazy, eager, values_of)
