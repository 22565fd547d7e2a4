"""A decoder block's training step beside `torch.compile`'s, and its loss over 50 steps beside the original's."""

import copy

import torch
from common import Setting

import kernelarc

STEPS = 50


def losses(call, block, inputs, target):
    optimizer = torch.optim.AdamW(block.parameters(), lr=1e-4)
    found = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(call(**inputs).float(), target)).backward()
        optimizer.step()
        found.append(loss.detach())
    return torch.stack(found)


def main(arguments=None):
    setting = Setting(__doc__, arguments)
    block = setting.block()
    inputs = setting.block_inputs(*((2, 10) if setting.tiny else (4, 2048)))
    x = inputs["hidden_states"].requires_grad_()
    original = copy.deepcopy(block)

    result = kernelarc.optimize(block, inputs, **setting.search)

    def step(call):
        cotangent = torch.randn_like(x)
        return lambda: torch.autograd.grad(call(**inputs), [x, *block.parameters()], cotangent)

    contenders = {"eager": block, "torch.compile": torch.compile(block), "KernelArc": result.kernel}
    seconds = setting.seconds({name: step(call) for name, call in contenders.items()}, rounds=30)
    print(f"On {setting.card}, forward and backward on {list(x.shape)}:")
    for name, taken in seconds.items():
        print(f"{name:>14}: {taken * 1e3:7.2f} ms, {seconds['torch.compile'] / taken:.2f}x torch.compile")

    target = x.detach().float().roll(1, 1)
    found = losses(result.kernel, block, inputs, target)
    expected = losses(original, original, inputs, target)
    gap = float((found / expected - 1).abs().max())
    print(f"The loss goes from {found[0]:.4f} to {found[-1]:.4f}, within {gap:.3%} of the original's at every step.")
    return result, found, gap


if __name__ == "__main__":
    main()
