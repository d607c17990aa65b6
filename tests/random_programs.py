"""Seeded random programs over all primitives but the recurrent ones, with odd shapes, layouts and named dims."""

import math
from string import ascii_lowercase

from support import program

SIZES = (1, 2, 3, 4, 5, 7, 8, 16, 19, 32, 49, 130, 700, 2500)
UNARY = ("tanh()", "relu(alpha = 0.1)", "abs()", "logistic()", "gelu_erf()", "swish()", "square()", "mul(0.5)", "sin()")
KINDS = ("sum", "mean", "max", "min", "logsumexp", "norm_lp_sum", "norm_lp_power_p_sum")
MOST_ELEMENTS = 30000
STORED = ("f32", "f32", "f16", "bf16", "s8", "u8", "s32", "f64", "f8_e4m3")


class RandomProgram:
    """A smooth program has only f32 in it, so that its gradient can be checked."""

    def __init__(self, random, smooth):
        self.random, self.smooth = random, smooth
        self.parameters, self.statements, self.statistics, self.shapes, self.dims = [], [], [], {}, {}
        shape = [random.choice(SIZES) for _ in range(random.randint(1, 5))]
        while math.prod(shape) > 12000:
            shape[random.randrange(len(shape))] = random.choice(SIZES[:4])
        self.named = {size: f"N{size}" for size in shape if size > 1 and random.random() < 0.3}
        latest = self.statement(f"reorder({self.parameter(shape)})", shape)
        for _ in range(random.randint(1, 6)):
            plain = [self.unary, self.binary, self.binary, self.reduce, self.softmax, self.lrn, self.view, self.matmul]
            step = random.choice([*plain, self.slide, self.slide, self.resample, self.norm, self.join, self.attend])
            latest = step(latest if random.random() < 0.8 else random.choice(list(self.shapes)))
        extra = random.sample(list(self.shapes), random.choice([0, 0, 1, 2]))
        results = [self.result(value) if random.random() < 0.7 else value for value in [latest, *extra]]
        self.text = program(
            ", ".join(self.parameters), "\n  ".join(self.statements), ", ".join(results + self.statistics)
        )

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
        width = self.random.choice(SIZES[:10])
        if depth > 130 or len(self.shapes[x]) < 2 or math.prod(self.shapes[x][:-1]) * width > MOST_ELEMENTS:
            return self.unary(x)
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
        return self.resized(calls, [*shape[:axis], size, *shape[axis + 1 :]])

    def resized(self, calls, shape):
        """A computed size that equals a named one would not be known to, so it gets that name."""
        return self.statement(f"{calls} |> reshape(shape = {self.spelt(shape)})", shape)

    def slide(self, x):
        choice, shape = self.random.choice, self.shapes[x]
        if not 3 <= len(shape) <= 5 or shape[1] > 49:
            return self.unary(x)
        (batch, channels, *extents), op = shape, choice(["conv", "conv", "deconv", "pool"])
        kernel, stride = ([choice([1, 2, 3]) for _ in extents] for _ in range(2))
        padding, dims = [size // 2 for size in kernel], list(zip(extents, kernel, stride, strict=True))
        sizes = [(n - 1) * s + k - k // 2 if op == "deconv" else (n + k // 2 * 2 - k) // s + 1 for n, k, s in dims]
        geometry = f"stride = {stride}, padding = {padding}" + ", padding_after = 0" * (op == "deconv")
        if op == "pool":
            calls = f"pool({x}, kind = avg_{choice(['in', 'ex'])}clude_padding, kernel = {kernel}, {geometry})"
            return self.resized(calls, [batch, channels, *sizes])
        groups = choice([n for n in (1, 1, 2, channels) if channels % n == 0])
        outputs = groups * choice([1, 2, 3])
        if batch * outputs * math.prod(sizes) > MOST_ELEMENTS:
            return self.unary(x)
        w = self.parameter([outputs, channels // groups, *kernel])
        return self.resized(f"{op}({x}, {w}, groups = {groups}, {geometry}) |> mul(0.2)", [batch, outputs, *sizes])

    def resample(self, x):
        shape = self.shapes[x]
        size = [max(round(n * self.random.choice([0.4, 1, 1.3, 2])), 1) for n in shape[2:]]
        if not 3 <= len(shape) <= 5 or math.prod(shape[:2] + size) > MOST_ELEMENTS:
            return self.unary(x)
        return self.resized(
            f"resample({x}, size = {size}, kind = {self.random.choice(['nearest', 'linear'])})", shape[:2] + size
        )

    def norm(self, x):
        shape = self.shapes[x]
        op = self.random.choice(["layer_norm", "rms_norm", "batch_norm", "group_norm"][: 2 * len(shape)])
        scale = self.parameter(shape[-1:] if op in ("layer_norm", "rms_norm") else shape[1:2])
        groups = self.random.choice([n for n in range(1, 8) if shape[1] % n == 0]) if op == "group_norm" else 0
        y = self.statement(f"{op}({x}, scale = {scale}, eps = 0.1{f', groups = {groups}' * bool(groups)})", shape)
        if op != "rms_norm" and self.random.random() < 0.5:
            self.statements[-1] = self.statements[-1].replace(" =", f", {y}_mean, {y}_variance =", 1)
            self.statistics.append(f"{y}_{self.random.choice(['mean', 'variance'])}")
        return y

    def join(self, x):
        shape = self.shapes[x]
        axis, count = self.random.randrange(len(shape)), self.random.choice([1, 3, 12])
        other = [count if dim == axis else size for dim, size in enumerate(shape)]
        if math.prod(other) > 12000:
            return self.unary(x)
        if self.random.random() < 0.5:
            other[axis] += shape[axis]
            return self.resized(
                f"concat({x}, {self.parameter([*shape[:axis], count, *shape[axis + 1 :]])}, axis = {axis})", other
            )
        source = self.parameter(
            [size if dim == axis or self.random.random() < 0.5 else 1 for dim, size in enumerate(other)]
        )
        index = f"%v{len(self.statements)}"
        self.statements.append(f"{index} = abs({source}) |> mul({shape[axis] // 2 + 1}) : s32")
        return self.resized(f"gather({x}, {index}, axis = {axis})", other)

    def attend(self, x):
        shape = self.shapes[x]
        if len(shape) < 2 or shape[-1] > 130 or math.prod(shape[:-1]) > 200:
            return self.unary(x)
        length, stack = self.random.choice(SIZES[:12]), [n if self.random.random() < 0.7 else 1 for n in shape[:-2]]
        keys, values = self.parameter([*stack, shape[-1], length]), self.parameter([*stack, length, shape[-1]])
        return self.statement(f"matmul({x}, {keys}) |> mul(0.2) |> softmax(axis = -1) |> matmul({values})", shape)
