"""PyTorch code as one kernel, and its gradient through autograd."""

import torch

import dnnc


@dnnc.jit
def masked_log_probs(logits, mask, temperature):
    return (logits / temperature).masked_fill(mask, -1e4).log_softmax(-1)


device = "cuda" if torch.cuda.is_available() else "cpu"
logits = torch.randn(8, 1000, device=device, requires_grad=True)
mask = torch.rand(1000, device=device) < 0.1

log_probs = masked_log_probs(logits, mask, 0.7)
(gradient,) = torch.autograd.grad(log_probs[:, 0].sum(), logits)

expected = masked_log_probs.__wrapped__(logits, mask, 0.7)
torch.testing.assert_close(log_probs, expected)
torch.testing.assert_close(gradient, torch.autograd.grad(expected[:, 0].sum(), logits)[0])
print(masked_log_probs.kernels[0].source)
