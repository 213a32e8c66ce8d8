"""The table of FLOPs and bytes in docs/counting.md."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.helpers import observe

X = torch.rand(4, 8)  # 32 elements, 128 bytes
IMAGE = torch.rand(1, 2, 6, 6)  # 72 elements
SQUARE = torch.eye(6) + 0.1
ROWS = torch.tensor([0, 2, 2])
LABELS = torch.tensor([0, 1, 2, 3])
TABLE = torch.rand(1000, 8)


def cost_of(function):
    profile = observe(function)
    assert profile.uncounted == ()
    return profile.total.all_phases


@pytest.mark.parametrize(
    ("function", "flops"),
    [
        (lambda: X + X[0], 32),
        (lambda: X[:, :1] * X[0], 32),
        (lambda: X > 0, 32),
        (lambda: torch.special.bessel_j0(X), 32),
        (lambda: X.sigmoid(), 3 * 32),
        (lambda: F.silu(X), 4 * 32),
        (lambda: F.gelu(X), 5 * 32),
        (lambda: torch.addcmul(X, X, X), 3 * 32),
        (lambda: torch._foreach_sqrt([X, IMAGE]), 32 + 72),
        (lambda: torch.addmm(X[0, :4], X, X.T), 2 * 128 + 16),
        (lambda: torch.addmm(X[0, :4], X, X.T, beta=0), 2 * 128),
        (lambda: X.sum(1), 32),
        (lambda: X.norm(), 2 * 32),
        (lambda: X.var(0), 4 * 32),
        (lambda: X.cumsum(1), 32),
        (lambda: X.sort(1), 32 * 3),
        (lambda: X.softmax(1), 5 * 32),
        (lambda: F.layer_norm(X, (8,)), 5 * 32),
        (lambda: F.layer_norm(X, (8,), X[0], X[1]), 7 * 32),
        (lambda: F.group_norm(IMAGE, 2), 5 * 72),
        (lambda: F.batch_norm(X, None, None, training=True), 5 * 32),
        (lambda: F.batch_norm(X, X[0], X[1], X[2], X[3]), 4 * 32),
        (lambda: F.max_pool2d(IMAGE, 2), 72),
        (lambda: F.avg_pool2d(IMAGE, (3, 2), stride=1), 2 * 4 * 5 * 6),
        (lambda: F.adaptive_avg_pool2d(IMAGE, 4), 2 * 16 * 4),  # every window is 2 by 2
        (lambda: F.interpolate(IMAGE, scale_factor=2, mode="bilinear"), 288 * 8),
        (lambda: F.interpolate(IMAGE, scale_factor=2), 0),
        (lambda: F.grid_sample(IMAGE, X.view(1, 4, 4, 2), align_corners=True), 32 * 8),
        (lambda: F.mse_loss(X, X), 3 * 32),
        (lambda: F.cross_entropy(X, LABELS), 5 * 32 + 4),
        (lambda: F.binary_cross_entropy_with_logits(X, X), 8 * 32),
        (lambda: F.embedding(ROWS, TABLE), 0),
        (lambda: F.embedding_bag(ROWS, TABLE, ROWS[:1]), 3 * 8),
        (lambda: X.index_add(0, ROWS, X[:3]), 24),
        (lambda: X.index_put((ROWS,), X[0], accumulate=True), 24),
        (lambda: X.index_put((ROWS[:, None], ROWS), X[0, :3], accumulate=True), 9),
        (lambda: torch.cdist(X, X, p=1), 3 * 16 * 8),
        (lambda: torch.fft.rfft(X), 4 * 2.5 * 8 * 3),
        (lambda: torch.fft.fft(torch.complex(X, X)), 4 * 5 * 8 * 3),
        (lambda: torch.linalg.cholesky(SQUARE), 216 / 3),
        (lambda: torch.linalg.inv(SQUARE), 2 * 216),
        (lambda: torch.linalg.solve(SQUARE, SQUARE[:, :2]), 2 * 216 / 3 + 2 * 2 * 36),
        (lambda: torch.linalg.qr(SQUARE, mode="r"), 4 * 216 / 3),
        (lambda: torch.linalg.eigh(SQUARE), 9 * 216),
        (lambda: torch.linalg.svd(SQUARE), 22 * 216),
    ],
)
def test_flops(function, flops):
    assert cost_of(function).flops == flops


@pytest.mark.parametrize(
    ("function", "moved"),
    [
        (lambda: X.clone(), 2 * 128),
        (lambda: X.half(), 128 + 64),
        (lambda: torch.cat([X, X]), 4 * 128),
        (lambda: X[0].expand(100, 8).contiguous(), 32 + 3200),
        (lambda: torch.zeros(4, 8), 128),
        (lambda: torch.randn(4, 8), 128),
        (lambda: F.embedding(ROWS, TABLE), 3 * 8 + 2 * 3 * 32),
        (lambda: TABLE[ROWS], 3 * 8 + 2 * 3 * 32),
        (lambda: TABLE.index_copy_(0, ROWS, X[:3]), 3 * 8 + 2 * 3 * 32),
        (lambda: X.T.unsqueeze(0)[:, 1:], 0),
    ],
)
def test_data_movement_has_bytes_and_no_flops(function, moved):
    cost = cost_of(function)
    assert (cost.bytes, cost.flops) == (moved, 0)


def test_bytes_are_inputs_read_once_and_outputs_written_once():
    out = torch.empty(4, 4)
    assert cost_of(lambda: X @ X.T).bytes == 2 * 128 + 64
    assert cost_of(lambda: torch.mm(X, X.T, out=out)).bytes == 2 * 128 + 64
    assert cost_of(lambda: out.neg_()).bytes == 2 * 64
    assert cost_of(lambda: torch._foreach_neg_([out])).bytes == 2 * 64


def test_the_backward_of_a_norm_counts_the_gradients_that_it_gives():
    def backward(norm, grad):
        output = norm(X.clone().requires_grad_(grad))
        return cost_of(lambda: output.backward(X)).flops

    assert backward(nn.LayerNorm(8), True) == (8 + 2 + 1) * 32
    assert backward(nn.LayerNorm(8), False) == (2 + 1) * 32
    assert backward(nn.LayerNorm(8).requires_grad_(False), True) == 8 * 32


@pytest.mark.parametrize(
    ("kind", "options", "per_element"),
    [
        (torch.optim.Adam, {}, 13),
        (torch.optim.AdamW, {"amsgrad": True}, 15),
        (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}, 4),
        (torch.optim.Adagrad, {}, 8),
    ],
)
@pytest.mark.parametrize("mode", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_an_optimizer_costs_the_same_in_every_form(kind, options, per_element, mode):
    parameter = nn.Parameter(torch.ones(1000))
    parameter.grad = torch.ones(1000)
    optimizer = kind([parameter], **options, **mode)
    optimizer.step()
    flops = cost_of(optimizer.step).flops
    # Adagrad's foreach form scales the gradients apart, and each form adds one to its step count.
    extra = kind is torch.optim.Adagrad and mode.get("foreach", False)
    assert flops // 1000 == per_element + extra
