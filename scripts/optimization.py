"""The resumable optimization loop of every training stage."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

CHECKPOINT_INTERVAL = 100  # steps


def fit_model(model: nn.Module, compute_loss: Callable[[int], Tensor], steps: int, lr: float, checkpoint: Path) -> None:
    """Minimize `compute_loss(step)`, with Muon on the hidden matrices and Adam on the other parameters.

    `compute_loss` must seed its batch from the step, so that a run resumed from `checkpoint` gets the same data.
    """
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    hidden = {n: p for n, p in parameters.items() if p.ndim > 1 and min(p.shape[:2]) >= 16 and "_embedding.w" not in n}
    matrices = [weight.detach().view(len(weight), -1) for weight in hidden.values()]  # 2-D views, as Muon requires
    optimizers: list[torch.optim.Optimizer] = [
        torch.optim.Muon(matrices, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam([value for name, value in parameters.items() if name not in hidden], betas=(0.9, 0.99)),
    ]
    components: list[nn.Module | torch.optim.Optimizer] = [model, *optimizers]
    first_step = 0
    if checkpoint.exists():
        first_step, states = torch.load(checkpoint, weights_only=True)
        for component, state in zip(components, states, strict=True):
            component.load_state_dict(state)
    mean_loss = 0.0
    start_time = time.monotonic()
    for step in range(first_step, steps):
        model.zero_grad()
        loss = compute_loss(step)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters.values(), max_norm=1.0)
        for matrix, weight in zip(matrices, hidden.values(), strict=True):
            matrix.grad = None if weight.grad is None else weight.grad.reshape(matrix.shape)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = lr * min((step + 1) / 50, 1, 1.6 * (1 - step / steps))
            optimizer.step()
        mean_loss += loss.item() / CHECKPOINT_INTERVAL
        if (step + 1) % CHECKPOINT_INTERVAL == 0:
            seconds = time.monotonic() - start_time
            print(f"{checkpoint.stem} {step + 1}/{steps} loss {mean_loss:.5f} {seconds:.0f} s", flush=True)
            save_atomic((step + 1, [component.state_dict() for component in components]), checkpoint)
            mean_loss = 0.0


def save_atomic(data: object, path: Path) -> None:
    torch.save(data, path.with_suffix(".part"))
    path.with_suffix(".part").replace(path)
