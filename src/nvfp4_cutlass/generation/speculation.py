"""Spares transformers' loop for speculation most of its waits for the GPU.

There are over a hundred in each round, which together take longer than the step.
"""

import functools
from typing import Any

import torch
from transformers.generation.candidate_generator import PromptLookupCandidateGenerator


def look_up_on_the_host(generator: Any) -> None:
    """Makes prompt lookup search a copy of the text, unless logits processors must see it."""
    is_lookup = type(generator) is PromptLookupCandidateGenerator
    if not is_lookup or generator.logits_processor:
        return
    own, generator.logits_processor = generator.get_candidates, None
    if isinstance(generator.eos_token_id, torch.Tensor):
        generator.eos_token_id = generator.eos_token_id.cpu()

    def get_candidates(text: torch.Tensor, **keywords: Any) -> tuple[torch.Tensor, Any]:
        candidates, logits = own(text.cpu(), **keywords)
        return candidates.to(text.device), logits

    generator.get_candidates = get_candidates


def _crop(cache: Any, tokens_to_remove: Any) -> None:
    type(cache).crop(cache, int(tokens_to_remove))


def crop_by_numbers(cache: Any) -> None:
    """Some releases pass crop() a tensor, which each layer would then read four times."""
    cache.crop = functools.partial(_crop, cache)


def restore_crop(cache: Any) -> None:
    vars(cache).pop("crop", None)
