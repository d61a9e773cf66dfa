"""Prompt lookup and assisted decoding verify their candidates through a captured step."""

import copy
import functools

import pytest
import torch

import nvfp4_cutlass as nv
from tests.support.generation import GREEDY, assert_agrees_with_plain, cache_in, tiny

pytest.importorskip("transformers")
from nvfp4_cutlass.generation.decode_graph import DecodeGraph

pytestmark = pytest.mark.filterwarnings("error:generate.. is not sped up")
# Any token can be looked up in this, so most steps have candidates.
EVERY_TOKEN = torch.arange(1, 128)[None]


@pytest.fixture
def widths(monkeypatch):
    """Lists the number of tokens in each replayed step."""
    widths, own = [], DecodeGraph.logits

    def logits(graph):
        result = own(graph)
        widths.append(result.shape[1])
        return result

    monkeypatch.setattr(DecodeGraph, "logits", logits)
    return widths


@pytest.mark.parametrize("window", [None, 9])
def test_prompt_lookup(device, counts, widths, window):
    model = nv.optimize(tiny("mistral", device, sliding_window=window, num_hidden_layers=1))
    keywords = {"prompt_lookup_num_tokens": 5, "max_new_tokens": 24}
    out, _ = assert_agrees_with_plain(model, EVERY_TOKEN, **keywords)
    assert max(widths) == 6 and counts["traces"] <= 2 and counts["captures"] <= 4
    assert [c.get_seq_length() for c in cache_in(out).values()] == [out.sequences.shape[1] - 1]
    assert "_call_impl" not in vars(model)
    assert not any("crop" in vars(cache) for cache in cache_in(out).values())


@pytest.mark.parametrize("keywords", [{}, {"eos_token_id": [7, 90]}, {"suppress_tokens": [8, 60]}])
def test_prompt_lookup_proposes_what_transformers_would(device, counts, monkeypatch, keywords):
    model, rounds = tiny("llama", device, num_hidden_layers=1), []
    own = type(model).prepare_inputs_for_generation

    @functools.wraps(own)
    def recorded(self, input_ids, **others):
        rounds[-1].append(input_ids.tolist())
        return own(self, input_ids, **others)

    monkeypatch.setattr(type(model), "prepare_inputs_for_generation", recorded)
    for prepare in (lambda model: model, nv.optimize):
        rounds.append([])
        options = GREEDY | keywords | {"prompt_lookup_num_tokens": 5}
        prepare(model).generate(EVERY_TOKEN.to(device), **options)
    assert rounds[0] == rounds[1] and counts["replays"] > 1


def test_an_assistant_whose_candidates_are_mostly_right(counts, widths):
    model = tiny("llama", num_hidden_layers=1)
    assistant = copy.deepcopy(model)
    assistant.lm_head.weight.data += 0.05 * torch.randn_like(assistant.lm_head.weight)
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    keywords = GREEDY | {"max_new_tokens": 30}
    plain = model.generate(EVERY_TOKEN[:, :9], **keywords)
    out, _ = assert_agrees_with_plain(
        nv.optimize(model), EVERY_TOKEN[:, :9], assistant_model=assistant, **keywords
    )
    assert torch.equal(out.sequences, plain)
    assert 5 < len(widths) < 20 and max(widths) == 5


def test_a_hybrid_speculates_at_the_plain_speed(counts):
    model = nv.optimize(tiny("lfm2", layer_types=["conv", "full_attention"]))
    with pytest.warns(nv.PerformanceWarning, match="roll back its convolution or recurrent"):
        assert_agrees_with_plain(model, EVERY_TOKEN, prompt_lookup_num_tokens=3)
