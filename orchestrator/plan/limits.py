"""Says what a server cannot be asked. Such a task is refused by name before anything runs."""

from dataclasses import dataclass, fields
from typing import Self

from evalsweep.tasks.errors import Unsuited
from evalsweep.tasks.requests import Request, Sampling
from evalsweep.workers.encoding import messages_of
from evalsweep.workers.engines.servers.served import Served

_NO_TOKENIZER = "Name the model's tokenizer with --tokenizer."


@dataclass(frozen=True, slots=True)
class Limits:
    """Says what a server can do. The defaults set no limit. Its `repr` is part of a key in the store's memory."""

    server: str = ""
    scores: bool = True
    counts: bool = True
    """Tokens can be counted only where there is a tokenizer."""
    takes_ids: bool = True
    completes: bool = True
    unsupported: tuple[str, ...] = ()

    @classmethod
    def of(cls, served: Served, *, has_tokenizer: bool) -> Self:
        counts = has_tokenizer or served.tokenizes
        return cls(served.kind, served.scores, counts, served.takes_ids, served.completes, served.unsupported)

    @property
    def always_samples(self) -> bool:
        """Tells whether the server takes no temperature but 1."""
        return "temperature" in self.unsupported

    def check_counts(self) -> None:
        if not self.counts:
            raise Unsuited(
                f"it needs the lengths of texts in tokens, which {self.server} does not give.", _NO_TOKENIZER
            )

    def check(self, request: Request) -> None:
        """Raises `Unsuited` if the server cannot take this request, which has been fitted to the window."""
        is_chat = messages_of(request.prompt) is not None
        if not request.sampling:
            if not self.scores:
                raise Unsuited(
                    f"it needs exact log-likelihoods, which {self.server} does not give.",
                    "Use a task with written answers, or a server such as vLLM or llama.cpp.",
                )
            self.check_counts()
            if is_chat:
                raise Unsuited(f"it needs the chat template, which {self.server} does not show.", _NO_TOKENIZER)
        elif not self.completes and not is_chat:
            raise Unsuited(f"{self.server} takes only chats.", "Add --chat.")
        elif settings := self._settings_to_change(request.sampling):
            flag = " ".join(f"--gen {name}={value:g}" for name, value in settings.items())
            if "temperature" in settings:
                wanted = f"temperature {request.sampling.temperature:g}"
                raise Unsuited(f"it asks for {wanted}, and {self.server} takes only 1.", f"To sample at 1, add {flag}.")
            raise Unsuited(f"{self.server} has no {' or '.join(settings)}.", f"To do without, add {flag}.")
        elif request.truncated and (is_chat or not (self.counts and self.takes_ids)):
            raise Unsuited(f"its prompt cannot be cut by tokens for {self.server}.", "Leave out --truncate.")

    def _settings_to_change(self, sampling: Sampling) -> dict[str, float]:
        """Returns the generation settings that the server would reject or ignore, each with the value that it takes."""
        taken = Sampling(sampling.max_tokens, temperature=1)
        names = {name for name in self.unsupported if getattr(sampling, name) != getattr(taken, name)}
        if self.always_samples and not sampling.temperature:
            # A greedy request leaves out the task's values of these, which sampling would bring back.
            names |= {"top_p", "top_k", "min_p"}
        return {field.name: getattr(taken, field.name) for field in fields(Sampling) if field.name in names}
