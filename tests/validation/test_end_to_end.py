from types import SimpleNamespace

import torch

from sharktank_like.bundle.pools import CACHE
from sharktank_like.runtime.calls import Call, Span
from sharktank_like.validation.end_to_end import EndToEnd
from sharktank_like.validation.replay import EagerLogits


def tolerances(noise_by_batch_size):
    torch.manual_seed(0)
    outcomes, rounded, exact = [], [], []
    for size, noise in noise_by_batch_size.items():
        call = Call.of("decode", [Span.of([1], 0, {CACHE: [1]})] * size, size, 16)
        exact.append(torch.randn(size, 1, 50))
        rounded.append(exact[-1] + noise * torch.randn(size, 1, 50))
        outcomes.append(SimpleNamespace(call=call, shipped=rounded[-1:]))
    checks = EndToEnd(outcomes, EagerLogits(rounded, exact, exact)).checks()
    return {check.entry: check.tolerance for check in checks}


def test_a_noisy_batch_does_not_loosen_the_tolerance_of_a_smaller_one():
    alone, both = tolerances({1: 0.01}), tolerances({1: 0.01, 4: 0.5})
    assert both["decode_bs1"] == alone["decode_bs1"] < both["decode_bs4"] / 100
