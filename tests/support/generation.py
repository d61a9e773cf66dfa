"""Tiny models for `optimize`, and checks of what their generate() gives."""

import copy

import torch

import nvfp4_cutlass as nv
from tests.support.paths import MODELS

PROMPT = torch.tensor([[5, 9, 33, 71, 20, 8]])
GREEDY = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}
SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)


def _dtype_for(device):
    return torch.float32 if str(device) == "cpu" else torch.bfloat16


def sample(name="llama-ct-nvfp4a16", device="cpu", **keywords):
    return nv.from_pretrained(MODELS / name, device=device, dtype=_dtype_for(device), **keywords)


def tiny(kind, device="cpu", **settings):
    """Builds a quantized model. A setting of None leaves out one of the usual sizes."""
    import transformers

    settings = {
        name: x for name, x in (SIZES | settings).items() if x is not None or name not in SIZES
    }
    config = transformers.AutoConfig.for_model(kind, **({"initializer_range": 0.2} | settings))
    return quantized(transformers.AutoModelForCausalLM.from_config(config), device)


def quantized(model, device):
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.2)
    # float16 rounds little enough that a tiny router seldom changes its choice.
    dtype = torch.float32 if str(device) == "cpu" else torch.float16
    return nv.quantize_model(model.eval().to(device, dtype), method="max")


def last_graph(model):
    *_, (last,) = model.generate.__self__.steps.programs.values()
    return last.traced.graph


def compilations(monkeypatch, check=lambda inputs: None):
    """Returns a list that gains each graph that torch compiles. `check` may make it fail."""
    from nvfp4_cutlass.generation import segments

    compiled = []

    def backend(graph, inputs):
        check(inputs)
        compiled.append(graph)
        return graph.forward

    options = {"fullgraph": True, "dynamic": False, "backend": backend}
    monkeypatch.setattr(segments, "_compile", lambda s: torch.compile(s.forward, **options))
    return compiled


def left_padded(batch, length):
    mask = (torch.arange(length) >= torch.arange(batch)[:, None] % 4) * 1
    return torch.randint(1, 120, (batch, length)) * mask, mask


def cache_in(output):
    """Returns the keyword that continues a generate(), which differs between releases."""
    names = [name for name in ("cache", "past_key_values") if name in output]
    return {name: output[name] for name in names[:1]}


def assert_close(ours, plain, dtype):
    assert (ours - plain).norm() / plain.norm() < (1e-5 if dtype == torch.float32 else 0.02)


def assert_agrees_with_forward(model, prompt=PROMPT, mask=None, **keywords):
    """Compares the logits of generate() with those of one plain call on all of its tokens."""
    prompt = prompt.to(model.device)
    mask = torch.ones_like(prompt) if mask is None else mask.to(model.device)
    out = model.generate(prompt, attention_mask=mask, **(GREEDY | WITH_LOGITS | keywords))
    ours, tokens = torch.stack(out.logits, 1), out.sequences[:, :-1]
    mask = torch.nn.functional.pad(mask, (0, tokens.shape[1] - mask.shape[1]), value=1)
    with torch.no_grad():
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        plain = model(tokens, attention_mask=mask, position_ids=positions).logits
    assert_close(ours, plain[:, prompt.shape[1] - 1 :].float(), model.dtype)
    return out


def assert_agrees_with_plain(model, prompt=PROMPT, mask=None, **keywords):
    """Compares the logits of generate() with those of a plain one that is led to the same text."""
    prompt = prompt.to(model.device)
    mask = torch.ones_like(prompt) if mask is None else mask.to(model.device)
    keywords = GREEDY | WITH_LOGITS | {"attention_mask": mask} | keywords
    for_plain = keywords | copy.deepcopy(cache_in(keywords))
    out = model.generate(prompt, **keywords)

    def same_token(row, tokens):
        return [int(out.sequences[row, min(len(tokens), out.sequences.shape[1] - 1)])]

    for name in ("prompt_lookup_num_tokens", "assistant_model"):
        for_plain.pop(name, None)
    plain = type(model).generate(model, prompt, prefix_allowed_tokens_fn=same_token, **for_plain)
    assert_close(torch.stack(out.logits), torch.stack(plain.logits), model.dtype)
    return out, plain
