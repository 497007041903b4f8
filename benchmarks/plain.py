"""The baselines: what users write today, in eager float32 PyTorch with its defaults."""

import torch
import torch.nn.functional as F


def nominal_loss(model, x, y, eps):
    return F.cross_entropy(model(x), y)


def pgd(model, x, y, eps):
    attacked = x
    for _ in range(10):
        attacked = attacked.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(attacked), y), attacked)
        attacked = (x + (attacked.detach() + eps / 5 * gradient.sign() - x).clamp(-eps, eps)).clamp(0, 1)
    return attacked


def pgd_loss(model, x, y, eps):
    attacked = pgd(model.eval(), x, y, eps)
    return F.cross_entropy(model.train()(attacked), y)


def arub_loss(model, x, y, eps):
    x = x.detach().requires_grad_()
    lead = (model(x) * (1 - 2 * F.one_hot(y, 2))).sum(1)
    (gradient,) = torch.autograd.grad(lead.sum(), x, create_graph=True)
    return F.softplus(lead + eps * gradient.abs().sum((1, 2, 3))).mean()


LOSSES = {"nominal": nominal_loss, "pgd": pgd_loss, "arub": arub_loss}


def training_step(method, model, x, y, eps):
    optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step():
        optimiser.zero_grad()
        LOSSES[method](model, x, y, eps).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()

    return step


def compiled_half_pgd(model):
    """The same attack on a float16, channels-last, compiled model."""
    compiled = torch.compile(model.to(memory_format=torch.channels_last))

    def attack(x, y, eps):
        with torch.autocast(x.device.type, torch.float16):
            return pgd(compiled, x.contiguous(memory_format=torch.channels_last), y, eps)

    return attack
