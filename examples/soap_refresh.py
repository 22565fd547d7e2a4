"""The basis refresh of a SOAP optimiser, with `torch.linalg.qr` and with `kernelarc.ops.qr`. Needs a Hopper GPU.

SOAP keeps a Gram matrix of gradients for each side of each weight, and an estimate of its eigenvectors. A refresh
is one step of power iteration: multiply, then orthonormalise. Matrices of one size go through as one batch.
"""

import time

import torch

import kernelarc

# How many Gram matrices there are of each size, in a 12-layer transformer of width 768 with a few odd layers.
COUNTS = {768: 75, 2304: 12, 3072: 24, 1024: 1, 257: 1, 100: 1}


def refresh(grams, bases, qr):
    return [qr(gram @ basis).Q for gram, basis in zip(grams, bases, strict=True)]


def largest_loss(q):
    return (q.mT @ q - torch.eye(q.shape[-1], device=q.device)).abs().max().item()


def main():
    torch.manual_seed(0)
    grams = []
    bases = []
    for size, count in COUNTS.items():
        gradients = torch.randn(count, size, size, device="cuda") * torch.logspace(0, -3, size, device="cuda")
        grams.append(gradients @ gradients.mT)
        bases.append(torch.eye(size, device="cuda").expand(count, size, size))
    print(torch.cuda.get_device_name())
    for name, qr in (("torch.linalg.qr", torch.linalg.qr), ("kernelarc.ops.qr", kernelarc.ops.qr)):
        refresh(grams, bases, qr)
        torch.cuda.synchronize()
        start = time.perf_counter()
        refreshed = refresh(grams, bases, qr)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        loss = max(largest_loss(q.double()) for q in refreshed)
        print(f"{name:17} {seconds * 1e3:7.1f} ms, largest entry of Q'Q - I: {loss:.1e}")


if __name__ == "__main__":
    main()
