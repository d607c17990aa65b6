"""Seeded random programs over the streaming primitives and matmul, with odd shapes, layouts and named dims."""

import math
from string import ascii_lowercase

from support import program

SIZES = (1, 2, 3, 4, 5, 7, 8, 16, 19, 32, 49, 130, 700, 2500)
UNARY = ("tanh()", "relu(alpha = 0.1)", "abs()", "logistic()", "gelu_erf()", "swish()", "square()", "mul(0.5)", "sin()")
KINDS = ("sum", "mean", "max", "min", "logsumexp", "norm_lp_sum", "norm_lp_power_p_sum")
STORED = ("f32", "f32", "f16", "bf16", "s8", "u8", "s32", "f64", "f8_e4m3")


class RandomProgram:
    """A smooth program has only f32 in it, so that its gradient can be checked."""

    def __init__(self, random, smooth):
        self.random, self.smooth = random, smooth
        self.parameters, self.statements, self.shapes, self.dims = [], [], {}, {}
        shape = [random.choice(SIZES) for _ in range(random.randint(1, 5))]
        while math.prod(shape) > 12000:
            shape[random.randrange(len(shape))] = random.choice(SIZES[:4])
        self.named = {size: f"N{size}" for size in shape if size > 1 and random.random() < 0.3}
        latest = self.statement(f"reorder({self.parameter(shape)})", shape)
        for _ in range(random.randint(1, 6)):
            step = random.choice(
                [self.unary, self.binary, self.binary, self.reduce, self.softmax, self.lrn, self.view, self.matmul]
            )
            latest = step(latest if random.random() < 0.8 else random.choice(list(self.shapes)))
        extra = random.sample(list(self.shapes), random.choice([0, 0, 1, 2]))
        results = [self.result(value) if random.random() < 0.7 else value for value in [latest, *extra]]
        self.text = program(", ".join(self.parameters), "\n  ".join(self.statements), ", ".join(results))

    def layout(self, shape, blocks=True):
        letters = self.random.sample(ascii_lowercase[: len(shape)], len(shape))
        if not shape or self.random.random() < 0.5:
            return ""
        blocked = self.random.choice(letters)
        if blocks and self.random.random() < 0.3 and shape[ord(blocked) - ord("a")] not in self.named:
            return f"{{{''.join(letters).replace(blocked, blocked.upper())}{self.random.choice([4, 16])}{blocked}}}"
        return f"{{{''.join(letters)}}}"

    def spelt(self, shape):
        return f"[{', '.join(str(self.named.get(size, size)) for size in shape)}]"

    def parameter(self, shape):
        self.dims |= {self.named[size]: size for size in shape if size in self.named}
        dtype = "f32" if self.smooth else self.random.choice(["f32", "f16", "bf16"])
        self.parameters.append(f"%p{len(self.parameters)}: {dtype}{self.spelt(shape)}{self.layout(shape)}")
        return f"%p{len(self.parameters) - 1}"

    def statement(self, calls, shape, declared="f32"):
        name = f"%v{len(self.statements)}"
        self.statements.append(f"{name} = {calls} : {declared}")
        self.shapes[name] = shape
        return name

    def result(self, value):
        dtype = "f32" if self.smooth else self.random.choice(STORED)
        scale = 20 if dtype[0] in "su" else 1
        name = self.statement(f"mul({value}, {scale})", self.shapes[value], dtype + self.layout(self.shapes[value]))
        del self.shapes[name]
        return name

    def unary(self, x):
        return self.statement(f"reorder({x}) |> {self.random.choice(UNARY)}", self.shapes[x])

    def binary(self, x):
        shape = self.shapes[x]
        fitting = [v for v, other in self.shapes.items() if len(other) == len(shape) and self.broadcasts(other, shape)]
        if self.random.random() < 0.5:
            other = self.random.choice(fitting)
        else:
            other = self.parameter([size if self.random.random() < 0.6 else 1 for size in shape])
        return self.statement(f"{self.random.choice(['add', 'mul', 'prelu'])}({x}, {other})", shape)

    @staticmethod
    def broadcasts(small, large):
        return all(a in (1, b) for a, b in zip(small, large, strict=True))

    def reduce(self, x):
        shape = self.shapes[x]
        axes = self.random.sample(range(len(shape)), self.random.randint(1, len(shape)))
        calls = f"reduce({x}, kind = {self.random.choice(KINDS)}, axes = {axes}) |> mul(0.01)"
        return self.statement(calls, [1 if dim in axes else size for dim, size in enumerate(shape)])

    def softmax(self, x):
        op, axis = self.random.choice(["softmax", "log_softmax"]), self.random.randrange(len(self.shapes[x]))
        return self.statement(f"{op}({x}, axis = {axis})", self.shapes[x])

    def lrn(self, x):
        if not 3 <= len(self.shapes[x]) <= 5:
            return self.unary(x)
        region = self.random.choice(["across_channels", "across_channels", "within_channel"])
        window = [self.random.randint(0, 2), self.random.randint(0, 2)]
        calls = f"lrn({x}, size = 3, alpha = 0.5, beta = 0.75, k = 1, region = {region}, window = {window})"
        return self.statement(calls, self.shapes[x])

    def matmul(self, x):
        *stack, _, depth = [1, *self.shapes[x]]
        if depth > 130 or len(self.shapes[x]) < 2:
            return self.unary(x)
        width = self.random.choice(SIZES[:10])
        stack = [size if self.random.random() < 0.3 else 1 for size in stack[1:]]
        calls = f"matmul({x}, {self.parameter([*stack, depth, width])}) |> mul(0.2)"
        return self.statement(calls, [*self.shapes[x][:-1], width])

    def view(self, x):
        shape = self.shapes[x]
        axis, kind = self.random.randrange(len(shape)), self.random.randrange(4)
        if kind == 0:
            order = self.random.sample(range(len(shape)), len(shape))
            return self.statement(f"transpose({x}, order = {order})", [shape[dim] for dim in order])
        if kind == 1:
            start, step = self.random.randrange(shape[axis]), self.random.randint(1, 3)
            calls, size = (
                f"slice({x}, axis = {axis}, start = {start}, step = {step})",
                len(range(start, shape[axis], step)),
            )
        elif kind == 2:
            before, after = ([n * (dim == axis) for dim in range(len(shape))] for n in self.random.sample(range(4), 2))
            calls, size = (
                f"pad({x}, before = {before}, after = {after}, value = 0.5)",
                shape[axis] + sum(before + after),
            )
        else:
            target = self.random.sample(shape, len(shape))
            return self.statement(f"reshape({x}, shape = {self.spelt(target)})", target)
        # A computed size that equals a named one would not be known to, so it gets that name.
        changed = [*shape[:axis], size, *shape[axis + 1 :]]
        return self.statement(f"{calls} |> reshape(shape = {self.spelt(changed)})", changed)
