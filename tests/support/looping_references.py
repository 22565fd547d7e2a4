"""Other people's ways to write the three bound families: other names, orders, layouts and sizes.

Each has look-alikes, made by one edit that keeps its signature and changes its mathematics.
"""

from tests.support.helpers import problem

PAGED = """
def run(table, values, keys, temperature, starts, tail, x, first_rows):
    result, log_sum = torch.zeros_like(x), torch.full(x.shape[:2], -math.inf, device=x.device)
    for b in range(len(tail)):
        own = table[starts[b] : starts[b + 1]].long()
        count, rows = (len(own) - 1) * keys.shape[2] + int(tail[b]), int(first_rows[b + 1] - first_rows[b])
        k, v = (cache[own].transpose(0, 1).flatten(1, 2).float() for cache in (keys, values))
        k, v = (heads.repeat_interleave(x.shape[1] // len(heads), 0) for heads in (k, v))
        for i in range(rows):
            if (seen := i + 1 + count - rows) > 0:
                row = int(first_rows[b]) + i
                logits = torch.einsum("hd,hkd->hk", x[row].float(), k[:, :seen]) * temperature
                log_sum[row] = logits.logsumexp(1)
                result[row] = torch.einsum("hk,hkd->hd", logits.softmax(1), v[:, :seen])
    return {"log_sum": log_sum, "result": result}

def generate(axes, device):
    n, half = axes["n"], {"dtype": torch.float16, "device": device}
    values, keys = torch.randn(2, 2 * n, 2, axes["page"], 64, **half)
    return {
        "table": torch.randperm(2 * n)[: 2 * n // axes["page"]], "values": values, "keys": keys,
        "starts": torch.arange(3) * n // axes["page"], "tail": torch.full((2,), axes["page"]),
        "x": torch.randn(2 * n, 6, 64, **half), "first_rows": torch.arange(3) * n,
    }
"""

NVFP4 = """
def pack(matrix):
    g = 2688 / matrix.abs().max().float()
    blocks = matrix.reshape(len(matrix), -1, 16)
    s = ((blocks.abs().amax(2) / 6).float() * g).to(torch.float8_e4m3fn)
    y = (blocks.float() * (1 / (s.float() * (1 / g))).clamp(max=3.4e38)[..., None]).flatten(1)
    up, down = y.new_tensor([0.75, 1.75, 3.5]), y.new_tensor([0.25, 1.25, 2.5, 5])
    codes = (torch.bucketize(y.abs(), up, right=True) + torch.bucketize(y.abs(), down) + 8 * (y < 0)).byte()
    padded = F.pad(s.float(), (0, -s.shape[1] % 4, 0, -len(s) % 128))
    swizzled = padded.view(len(padded) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).flatten().to(s.dtype)
    return (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.float4_e2m1fn_x2), swizzled, 1 / g

def gemm(a, b):
    (a, a_scales, a_factor), (b, b_scales, b_factor) = pack(a), pack(b)
    sums = torch._scaled_mm(a, b.t(), a_scales, b_scales, out_dtype=torch.bfloat16)
    return (sums.float() * a_factor * b_factor).bfloat16()

def run(bias, values, queries, sharpness, keys):
    context, probabilities = torch.empty_like(queries), bias.new_empty(*queries.shape[:3], keys.shape[2])
    for b in range(len(queries)):
        for h in range(queries.shape[1]):
            logits = gemm(queries[b, h], keys[b, h // 2]) * sharpness + bias[b, 0]
            probabilities[b, h] = torch.softmax(logits, -1, dtype=torch.float32)
            context[b, h] = gemm(probabilities[b, h], values[b, h // 2].T.contiguous())
    return probabilities, context

def generate(axes, device):
    n = axes["n"]
    shapes = {"bias": (1, 1, n, n), "values": (1, 1, n, 64), "queries": (1, 2, n, 64), "keys": (1, 1, n, 64)}
    return {name: torch.randn(shape, device=device).bfloat16() for name, shape in shapes.items()}
"""

MOE = """
def run(w3, w2, w1, inputs, shares, upstream, chosen):
    totals = [torch.zeros_like(tensor) for tensor in (w1, w2, w3, shares, inputs)]
    for e in chosen.unique().tolist():
        with torch.enable_grad():
            a, b, c, s, x = leaves = [t.detach().requires_grad_() for t in (w1[e], w2[e], w3[e], shares, inputs)]
            y = (F.silu(x @ a) * (x @ c)) @ b * (s * (chosen == e)).sum(1, keepdim=True)
            gradients = torch.autograd.grad(y, leaves, upstream)
        for total, gradient in zip([totals[0][e], totals[1][e], totals[2][e], *totals[3:]], gradients):
            total += gradient
    return tuple(totals)

def generate(axes, device):
    n, shapes = axes["n"], {"w1": (3, 48, 32), "w2": (3, 32, 48), "w3": (3, 48, 32)}
    shares, chosen = torch.rand(n, 3).softmax(1).topk(2)
    weights = {name: torch.randn(shape) * 0.2 for name, shape in shapes.items()}
    inputs, upstream = torch.randn(2, n, 48)
    return weights | {"inputs": inputs, "upstream": upstream, "shares": shares, "chosen": chosen.int()}
"""

FAMILIES = {  # the source, its inputs, its outputs, and its workload
    "paged_prefill": (
        PAGED,
        dict.fromkeys(["table", "values", "keys", "temperature", "starts", "tail", "x", "first_rows"], "custom")
        | {"temperature": 0.2},
        ("log_sum", "result"),
        {"page": 16},
    ),
    "nvfp4_attention": (
        NVFP4,
        dict.fromkeys(["bias", "values", "queries", "sharpness", "keys"], "custom") | {"sharpness": 0.15},
        ("probabilities", "context"),
        {"tolerance": {"max_atol": 0.005, "max_rtol": 0.02}},
    ),
    "moe_backward": (
        MOE,
        dict.fromkeys(["w3", "w2", "w1", "inputs", "shares", "upstream", "chosen"], "custom"),
        ("w1", "w2", "w3", "shares", "inputs"),
        {"tolerance": {"max_atol": 0.05, "max_rtol": 1e-5}},
    ),
}
LOOK_ALIKES = {
    "soft cap": ("paged_prefill", "* temperature", ".mul(temperature).tanh()"),
    # The workload has as many keys as queries, so on its own data this is the same function.
    "aligned at the start": ("paged_prefill", "i + 1 + count - rows", "min(i + 1, count)"),
    "sliding window": ("paged_prefill", "log_sum[row] = ", "logits[:, :-100] = -math.inf; log_sum[row] = "),
    "mask before the scale": ("nvfp4_attention", "* sharpness + bias[b, 0]", ".add(bias[b, 0]) * sharpness"),
    "never quantised": ("nvfp4_attention", "def run(", "gemm = lambda a, b: a @ b.T\ndef run("),
    "GELU": ("moe_backward", "F.silu", "F.gelu"),
}


def looping_problem(family, n, edit=("", "")):
    text, inputs, outputs, workload = FAMILIES[family]
    assert edit[0] in text
    return problem(text.replace(*edit), inputs, [workload | {"n": n}], outputs)
