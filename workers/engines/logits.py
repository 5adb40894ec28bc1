"""Reads scores and next tokens from a model's logits."""

import torch

from evalsweep.tasks.requests import NOT_A_NUMBER
from evalsweep.workers.engines.tokens import Generation


def read_logprobs(logits: torch.Tensor, rows: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the log-probability of each target token in its row, and whether no token is likelier there."""
    logits, rows = logits.float(), rows.to(logits.device)
    chosen = logits[rows, targets.to(logits.device)]
    return (chosen - logits.logsumexp(1)[rows]).cpu(), (chosen >= logits.amax(1)[rows]).cpu()


class Sampler:
    """Chooses one generation's tokens, applying penalties and cut-offs in vLLM's order."""

    def __init__(self, sequence: Generation) -> None:
        self.sequence = sequence
        self._chosen: list[int] = []
        self._generator = torch.Generator().manual_seed(sequence.seed)

    @property
    def read_tokens(self) -> list[int]:
        """Returns the prompt and as much of the answer as the model has been given, which is all but its last token."""
        return self.sequence.tokens + self._chosen[:-1]

    def advance(self, logits: torch.Tensor) -> int:
        """Chooses the next token, and passes it to the sequence."""
        logits = self._penalise(logits.float())
        best, token = logits.max(0)
        if not best.isfinite():
            self.sequence.fail(NOT_A_NUMBER)
            return 0
        self._chosen.append(self._draw(logits) if self.sequence.sampling.temperature > 0 else int(token))
        self.sequence.push(self._chosen[-1])
        return self._chosen[-1]

    def _penalise(self, logits: torch.Tensor) -> torch.Tensor:
        sampling = self.sequence.sampling
        if (penalty := sampling.repetition_penalty) != 1:
            seen = torch.tensor(self.sequence.tokens + self._chosen, device=logits.device).unique()  # type: ignore[no-untyped-call]
            logits = logits.index_put(
                (seen,), torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
            )
        if self._chosen and (sampling.presence_penalty or sampling.frequency_penalty):
            counts = torch.tensor(self._chosen, device=logits.device).bincount(minlength=len(logits))
            logits = logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
        return logits

    def _draw(self, logits: torch.Tensor) -> int:
        sampling = self.sequence.sampling
        weights, tokens = (logits / sampling.temperature).softmax(0).sort(descending=True, stable=True)
        weights = weights[weights >= sampling.min_p * weights[0]][: sampling.top_k or None]
        if sampling.top_p < 1:
            weights = weights[weights.cumsum(0) - weights < sampling.top_p * weights.sum()]
        # Back in the vocabulary's order, so that rounding which swaps two near-equal tokens does not change the draw.
        tokens, order = tokens[: len(weights)].sort()
        bounds = weights[order].cumsum(0)
        point = float(torch.rand((), generator=self._generator)) * bounds[-1]
        return int(tokens[torch.searchsorted(bounds, point, right=True).clamp(max=len(tokens) - 1)])
