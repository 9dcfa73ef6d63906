"""Linear recurrences token by token in float64, and problems to compare with that."""

import os
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

from hotpass.recurrence import linear_recurrence


def long(*arguments, **settings):
    """A test case that only `make test-recurrences` runs."""
    is_off = not os.environ.get("HOTPASS_TEST_LONG")
    return pytest.param(*arguments, marks=pytest.mark.skipif(is_off, reason="slow"), **settings)


def step_by_step(q, k, v, log_decay, beta, *, delta_rule, initial_state=None, document_ids=None):
    q, k = (x.repeat_interleave(v.size(2) // x.size(2), 2) for x in (q, k))
    state = v.new_zeros(v.size(0), v.size(2), k.size(3), v.size(3))
    state = state if initial_state is None else initial_state
    outputs = []
    for t, (q_t, k_t, v_t, g_t, beta_t) in enumerate(
        zip(*(x.unbind(1) for x in (q, k, v, log_decay, beta)), strict=True)
    ):
        state = state * g_t.exp()[..., None, None]
        if document_ids is not None and t > 0:
            state = state * (document_ids[:, t] == document_ids[:, t - 1])[:, None, None, None]
        if delta_rule:
            v_t = v_t - (k_t[..., None] * state).sum(-2)
        state = state + k_t[..., None] * (beta_t[..., None] * v_t)[..., None, :]
        outputs.append((q_t[..., None] * state).sum(-2))
    return torch.stack(outputs, 1), state


@dataclass(frozen=True)
class Problem:
    delta_rule: bool
    key_width: int
    value_width: int
    key_heads: int = 1
    heads: int = 1
    batch: int = 1
    has_states: bool = False
    is_packed: bool = False
    decay: float = 0.05  # the typical size of a log decay

    def inputs(self, length, dtype, device):
        def random(*shape):
            return torch.randn(self.batch, *shape, device=device)

        keys = [random(length, self.key_heads, self.key_width) + 0.5 for _ in "qk"]
        wide = [F.normalize(x, dim=-1) for x in keys]
        wide.append(random(length, self.heads, self.value_width))
        inputs = [x.to(dtype) for x in wide]
        inputs.append(-self.decay * random(length, self.heads).abs())
        inputs.append(random(length, self.heads).sigmoid())
        if self.has_states:
            inputs.append(random(self.heads, self.key_width, self.value_width))
        documents = (random(length) > 2).cumsum(1) if self.is_packed else None
        return inputs, documents

    def function(self, recurrence=linear_recurrence):
        def run(documents, q, k, v, log_decay, beta, initial=None):
            settings = {"initial_state": initial, "document_ids": documents}
            results = recurrence(q, k, v, log_decay, beta, delta_rule=self.delta_rule, **settings)
            return results if self.has_states else results[:1]

        return run

    def errors(self, function, length, dtype, device):
        """Of each result and each gradient, relative to its norm."""
        inputs, documents = self.inputs(length, dtype, device)
        inputs = [x.requires_grad_() for x in inputs]
        exact_inputs = [x.detach().double().requires_grad_() for x in inputs]
        got = function(documents, *inputs)
        want = self.function(step_by_step)(documents, *exact_inputs)
        tangents = [torch.randn_like(x) for x in got]
        got = [*got, *torch.autograd.grad(got, inputs, tangents)]
        want = [*want, *torch.autograd.grad(want, exact_inputs, [x.double() for x in tangents])]
        pairs = zip(got, want, strict=True)
        return [((a - b).norm() / (b.norm() + 1e-30)).item() for a, b in pairs]


# A few roundings of each dtype.
TOLERANCES = {torch.float32: 5e-6, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}


def assert_matches_steps(problem, function, length, dtype, device="cpu"):
    errors = problem.errors(function, length, dtype, device)
    assert all(error < TOLERANCES[dtype] for error in errors), errors
